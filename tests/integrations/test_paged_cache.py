import pytest
import torch

import kvext
from kvext.ops import native, queues


def reference(q, k, v, scale=None):
    """Causal attention of the last queries, in float64."""
    q, k, v = (x.double().cpu() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return scores.masked_fill(~seen, -torch.inf).softmax(3) @ v


TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.mark.parametrize(
    ("group", "head_dim", "dtype"),
    [
        (1, 64, torch.float32),
        (3, 24, torch.float16),
        (7, 8, torch.bfloat16),
        (2, 12, torch.float32),
        (2, 16, torch.float64),
    ],
)
def test_attend_is_causal_for_a_prompt_a_chunk_and_a_token(each_device, group, head_dim, dtype):
    q = torch.randn(2, 2 * group, 110, head_dim).to(each_device, dtype)
    k, v = torch.randn(2, 2, 2, 110, head_dim).to(each_device, dtype)
    layer = kvext.PagedCache(1, 2, head_dim, 2, dtype, each_device)[0]
    parts = zip(*(x.split([20, 1, 5, 1, 0, 50, 32, 1], 2) for x in (q, k, v)), strict=True)
    out = torch.cat([layer.attend(*part, scale=0.2) for part in parts], 2)
    assert (layer.seq_len, out.dtype) == (110, dtype)
    expected = reference(q, k, v, 0.2)
    torch.testing.assert_close(out.double().cpu(), expected, rtol=0, atol=TOLERANCES[dtype])


def test_a_narrow_cache_serves_a_float32_model(each_device):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=each_device)
    cache = kvext.PagedCache(2, 2, 16, dtype=torch.float16)
    out = cache[0].attend(q, k, v)
    torch.testing.assert_close(out.cpu(), reference(q, k.half(), v.half()).float())
    assert torch.equal(cache[1].update(k, v)[0], k.half().float())


def test_update_returns_views_that_seldom_move(each_device):
    k, v = torch.randn(2, 2, 3, 1000, 8, device=each_device)
    layer, blocks = kvext.PagedCache(1, 3, 8, batch_size=2)[0], []
    for at in range(1000):
        keys, values = layer.update(k[:, :, at : at + 1], v[:, :, at : at + 1])
        blocks.append(keys)
    assert torch.equal(keys, k)
    assert torch.equal(values, v)
    assert len({block.data_ptr() for block in blocks}) < 10


def test_a_cache_filled_in_inference_mode_goes_on_outside_it():
    layer, k = kvext.PagedCache(1, 1, 8)[0], torch.randn(1, 1, 2, 8)
    with torch.inference_mode():
        layer.update(k, k)
    assert torch.equal(layer.update(k, k)[0], torch.cat([k, k], 2))


GOOD = torch.zeros(1, 2, 3, 8)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("q", GOOD.clone().requires_grad_(), RuntimeError, r"q requires grad.*no_grad"),
        ("v", GOOD.clone().requires_grad_(), RuntimeError, r"v requires grad.*no_grad"),
        ("k", GOOD.transpose(1, 2), ValueError, r"k has shape \[1, 3, 2, 8\].*\[1, 2, any, 8\]"),
        ("k", GOOD[0], ValueError, "k has shape"),
        ("v", GOOD[:, :, :2], ValueError, "k has 3 tokens, but v has 2"),
        ("q", torch.zeros(1, 3, 3, 8), ValueError, "a multiple of 2"),
        ("q", GOOD[:, :, :1], ValueError, "q has shape"),
        ("k", GOOD.long(), TypeError, "k must hold floats"),
        ("q", GOOD.to("meta"), ValueError, "q is on meta"),
        ("v", GOOD.to("meta"), ValueError, "v is on meta"),
        ("k", [1.0], TypeError, "k must be a torch.Tensor"),
    ],
)
def test_bad_input_leaves_the_layer_as_it_was(name, value, error, message):
    layer = kvext.PagedCache(1, 2, 8)[0]
    layer.update(GOOD, GOOD)
    with pytest.raises(error, match=message):
        layer.attend(**{"q": GOOD, "k": GOOD, "v": GOOD, name: value})
    assert layer.seq_len == 3


def test_a_long_row_in_huge_pages_attends_as_float64_does():
    [layer] = kvext.PagedCache(1, 2, 64)
    q, k, v = torch.randn(3, 1, 2, 3001, 64)
    layer.update(k[:, :, :-1], v[:, :, :-1])
    assert layer.storage.pages[0].block.nbytes > 2 << 20
    out = layer.attend(*(x[:, :, -1:] for x in (q, k, v)))
    torch.testing.assert_close(out, reference(q[:, :, -1:], k, v).float())


@pytest.mark.parametrize("scale", [0, -0.5])
def test_sdpa_stands_in_at_any_scale(scale):
    q, k, v = torch.randn(3, 1, 2, 5, 20).double()
    out = kvext.PagedCache(1, 2, 20)[0].attend(q, k, v, scale=scale)
    torch.testing.assert_close(out, reference(q, k, v, scale))


@pytest.mark.parametrize("n_heads", [1, 2])
def test_views_of_trimmed_entries_can_be_appended_again(n_heads):
    layer, (k, v) = kvext.PagedCache(1, n_heads, 8)[0], torch.randn(2, 1, n_heads, 6, 8)
    keys, values = layer.update(k, v)
    kvext.trim_kv_cache([layer, layer], 4)
    stored = layer.update(keys[:, :, 1:5], values[:, :, 1:5])
    assert torch.equal(torch.stack(stored), torch.stack([k, v])[..., [0, 1, 1, 2, 3, 4], :])


def test_a_gpu_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(native, "has_cuda_build", lambda: True)
    monkeypatch.setattr(native, "cuda_build", str)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(ValueError, match=r"cuda:99 has compute capability 7\.5"):
        queues.queue(torch.device("cuda:99"))


@pytest.mark.parametrize("scale", [None, 1, 0.3])
def test_steps_of_one_token_are_recorded_once_for_each_block(scale, monkeypatch):
    (q, k, v), [layer], made = torch.randn(3, 2, 2, 90, 8), kvext.PagedCache(1, 2, 8, 2), []
    monkeypatch.setattr(
        "kvext.ops.native.cpu_recorder",
        lambda made_by=native.cpu_recorder: made.append(1) or made_by(),
    )
    steps = zip(q.split(1, 2), k.split(1, 2), v.split(1, 2), strict=True)
    found = torch.cat([layer.attend(*step, scale=scale) for step in steps], 2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale
    )
    torch.testing.assert_close(found, expected)
    assert len(made) == 2


@pytest.mark.parametrize("given", [torch.float16, None], ids=["as dtype", "by the first K"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_value_that_the_caches_type_cannot_hold_is_refused(each_device, given, name):
    layer = kvext.PagedCache(1, 1, 8, dtype=given)[0]
    ones = torch.ones(1, 1, 1, 8, device=each_device)
    layer.attend(ones.half(), ones.half(), ones.half())
    entries = {"k": ones, "v": ones, name: ones * -70000}
    with pytest.raises(ValueError, match=f"{name} has a value of magnitude 70000, .* 65504"):
        layer.attend(ones, **entries)
    assert layer.seq_len == 1
    assert layer.update(ones * 65504, ones)[0].max().item() == 65504
