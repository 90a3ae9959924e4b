"""What SDPA is asked for on CUDA."""

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvext
import kvext.integrations.transformers
from kvext.ops import sdpa
from tests.checkpoints import mean_kl, new_generator, random_tokens, tiny


@pytest.fixture
def calls(cuda, monkeypatch):
    """For each call on the GPU: whether cuDNN could have it, whether it has a mask in memory, and
    whether its query heads are grouped."""
    made, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noting(q, k, v, attn_mask=None, **options):
        if q.is_cuda:
            has_mask = attn_mask is not None and attn_mask.numel() > 0
            made.append(
                (torch.backends.cuda.cudnn_sdp_enabled(), has_mask, q.shape[1] > k.shape[1])
            )
        with monkeypatch.context() as patch:  # the causal bias knows the function by its identity
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
            return attend(q, k, v, attn_mask, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", noting)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    yield made
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("name", "masked"), [("llama3", [False] * 3), ("mistral", [False, False, True])]
)
def test_a_prefill_has_a_mask_only_once_a_window_hides_a_key(calls, name, masked):
    checkpoint, tokens = tiny(name, torch.float16), random_tokens(60)
    generator = new_generator(checkpoint.load("cuda", "auto"), tokens[:21])
    generator.append_tokens(tokens[21:])
    # Of the two layers, only the first attends with all the tokens of the longer append.
    assert calls == [(False, has_mask, not has_mask) for has_mask in masked]
    assert mean_kl([checkpoint.logits(tokens)], generator.get_logits()[0]) < 1e-4


def test_a_paged_cache_prefills_the_same_way(calls):
    layer = kvext.PagedCache(1, 2, 64)[0]
    for _ in range(2):
        q, k, v = torch.randn(1, 8, 20, 64).half().to("cuda").split([4, 2, 2], 1)
        layer.attend(q, k, v)
    assert calls == [(False, False, True)] * 2


def test_the_callers_own_choice_of_back_end_stands(cuda):
    flags = torch.backends.cuda

    def enabled():
        return flags.flash_sdp_enabled(), flags.math_sdp_enabled(), flags.cudnn_sdp_enabled()

    q = torch.ones(1, device=cuda)
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa.without_cudnn(q, enabled) == (False, True, False)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert sdpa.without_cudnn(q, enabled) == (False, False, True)


@torch.no_grad()
def test_a_transformers_prefill_is_kept_off_cudnn(calls):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tiny("llama").folder, attn_implementation="kvext").to("cuda")
    model(torch.tensor([random_tokens(20)], device="cuda"))
    assert [may_plan for may_plan, _, _ in calls] == [False] * 2
