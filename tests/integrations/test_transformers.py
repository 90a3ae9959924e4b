"""The oracle is the same model with transformers' own cache and eager attention."""

import copy

import pytest
import torch
import transformers

import kvext
from kvext.integrations.transformers import KvextCache
from kvext.ops import dense
from tests.checkpoints import assert_close, random_tokens, randomise, tiny

TOKENS = torch.tensor([random_tokens(30, seed) for seed in range(2)])
LEFT_PADDED = (torch.arange(30) >= torch.tensor([[0], [11]])).long()


def load(name, attention, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny(name).folder, attn_implementation=attention
    )
    return model.to(device)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, attend = [], dense.attend
    monkeypatch.setattr(dense, "attend", lambda *args: calls.append(args) or attend(*args))
    return calls


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("name", ["llama", "gpt2_fading", "mistral", "qwen2_windowed"])
@pytest.mark.parametrize(
    ("n_rows", "options"),
    [
        (2, {}),
        (2, {"do_sample": True, "num_return_sequences": 2}),
        (2, {"num_beams": 3}),
        (1, {"prompt_lookup_num_tokens": 3}),
        (1, {"assistant_model": "llama_biased"}),
    ],
)
def test_generate_gives_the_same_tokens(each_device, name, n_rows, options, kernel_calls):
    if "assistant_model" in options:
        options = {"assistant_model": load("llama_biased", "eager", each_device)}

    def run(model, **more):
        torch.manual_seed(0)
        tokens, mask = TOKENS[:n_rows].to(each_device), LEFT_PADDED[:n_rows].to(each_device)
        return model.generate(tokens, attention_mask=mask, max_new_tokens=10, **options, **more)

    ours = load(name, "kvext", each_device)
    cache = KvextCache(ours.config)
    tokens = run(ours, past_key_values=cache)
    assert torch.equal(tokens, run(load(name, "eager", each_device)))
    assert cache.get_seq_length() == tokens.shape[1] - 1
    assert kernel_calls


@torch.no_grad()
@pytest.mark.parametrize("has_hole", [False, True])
def test_steps_run_on_the_kernel_unless_the_mask_has_a_hole(each_device, has_hole, kernel_calls):
    model, mask = load("mistral", "kvext", each_device), LEFT_PADDED.clone()
    mask[0, 17] = not has_hole
    expected = load("mistral", "eager")(TOKENS, attention_mask=mask).logits
    cache, tokens, mask = KvextCache(model.config), TOKENS.to(each_device), mask.to(each_device)
    for start, end in (0, 24), (24, 25), (25, 30):
        logits = model(tokens[:, start:end], mask[:, :end], past_key_values=cache).logits
        assert_close(logits[:, -1].cpu(), expected[:, end - 1].numpy())
    assert len(kernel_calls) == (0 if has_hole else 4)


@torch.no_grad()
def test_a_windowed_cache_can_be_trimmed_copied_assigned_to_and_reset():
    model = load("mistral", "kvext")
    cache = KvextCache(model.config)
    expected = model(TOKENS, past_key_values=cache).logits.numpy()
    twin = kvext.trim_kv_cache(copy.deepcopy(cache), 20)
    twin.batch_select_indices(torch.tensor([1]))
    assert_close(model(TOKENS[1:, 10:], past_key_values=twin).logits, expected[1:, 10:])
    assert cache.get_seq_length() == 30
    cache.reset()
    assert_close(model(TOKENS[:1, :3], past_key_values=cache).logits, expected[:1, :3])


def test_gradients_flow_through_the_attention_but_not_the_cache():
    ours, theirs = load("llama", "kvext"), load("llama", "eager")
    for model in ours, theirs:
        model(TOKENS[:, :5], LEFT_PADDED[:, 9:14]).logits[:, -1].sum().backward()
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, expected.grad.numpy())
    with pytest.raises(RuntimeError, match="no_grad"):
        ours(TOKENS, past_key_values=KvextCache(ours.config))


def built(model_type, attention, **changes):
    sizes = {"vocab_size": 131, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes | {"num_hidden_layers": 2} | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    randomise(model)
    return model.eval()


@torch.no_grad()
def test_a_model_that_attends_by_itself_still_gets_its_mask():
    assert_close(
        built("bloom", "kvext")(TOKENS).logits, built("bloom", "eager")(TOKENS).logits.numpy()
    )


@torch.no_grad()
def test_an_option_that_sdpa_would_drop_is_refused():
    model = built("gemma2", "kvext", intermediate_size=8, num_key_value_heads=1, head_dim=16)
    with pytest.raises(ValueError, match=r"softcap.*eager"):
        model(TOKENS)


@torch.no_grad()
def test_a_model_whose_first_layer_is_recurrent_gets_its_masks_and_positions():
    sizes = {"num_hidden_layers": 3, "intermediate_size": 16, "lru_width": 32}
    model, expected = built("recurrent_gemma", "eager", **sizes), TOKENS
    for _ in range(6):
        logits = model(expected, use_cache=False).logits
        expected = torch.cat([expected, logits[:, -1:].argmax(2)], 1)
    options = {"max_new_tokens": 6, "eos_token_id": None}
    assert torch.equal(
        model.generate(TOKENS, past_key_values=KvextCache(model.config), **options), expected
    )
    assert torch.equal(kvext.generate(model, TOKENS, temperature=0, **options), expected)


def test_a_context_limit_under_another_name_is_kept():
    with pytest.raises(ValueError, match="past max_seq_len 32"):
        kvext.generate(built("mpt", "eager", max_seq_len=32), TOKENS, 3)
