import pytest
import torch
import transformers

import kvext
from kvext.integrations.transformers import KvextCache

CONFIG = transformers.LlamaConfig(num_hidden_layers=2)


class OlderCache:
    def __init__(self):
        self.key_cache, self.value_cache, self._seen_tokens = [], [], 0


def filled(kind, pairs):
    if kind == "tuples":
        return tuple(pairs)
    if kind == "older":
        cache = OlderCache()
        cache.key_cache, cache.value_cache = map(list, zip(*pairs, strict=True))
        cache._seen_tokens = pairs[0][0].shape[2]
    elif kind in ("paged", "layers"):
        batch, heads, _, head_dim = pairs[0][0].shape
        cache = kvext.PagedCache(2, heads, head_dim, batch)
        for layer, pair in zip(cache, pairs, strict=True):
            layer.update(*pair)
    else:
        config = CONFIG
        if kind == "windowed":
            config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=200)
        cache = KvextCache(config) if kind == "kvext" else transformers.DynamicCache(config=config)
        for index, pair in enumerate(pairs):
            cache.update(*pair, index)
    return list(cache) if kind == "layers" else cache


def contents(cache, like):
    """Each layer's K and V, after checking the length that the cache reports."""
    if isinstance(cache, tuple):
        return cache
    if isinstance(cache, OlderCache):
        assert cache._seen_tokens == cache.key_cache[0].shape[2]
        return list(zip(cache.key_cache, cache.value_cache, strict=True))
    if isinstance(cache, transformers.Cache):
        assert all(layer.get_seq_length() == layer.keys.shape[2] for layer in cache.layers)
        return [(layer.keys, layer.values) for layer in cache.layers]
    return [layer.update(like[:, :, :0], like[:, :, :0]) for layer in cache]


def assert_holds(cache, pairs, index):
    for found, given in zip(contents(cache, pairs[0][0]), pairs, strict=True):
        for actual, whole in zip(found, given, strict=True):
            assert torch.equal(actual.view(torch.int16), whole[:, :, index].view(torch.int16))


def random_pairs(device="cpu", head_dim=8):
    """Any bits at all, NaNs among them."""
    bits = torch.randint(-(2**15), 2**15, (2, 2, 2, 3, 10, head_dim), dtype=torch.int16)
    return [tuple(pair) for pair in bits.view(torch.float16).to(device)]


KINDS = ["paged", "layers", "kvext", "dynamic", "windowed", "older", "tuples"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.parametrize("n_trim", [-2, 0, 3, 10])
def test_trim_drops_the_last_entries(kind, n_trim):
    cache = filled(kind, pairs := random_pairs())
    result = kvext.trim_kv_cache(cache, n_trim)
    assert (result is cache) == (kind != "tuples")
    assert_holds(result, pairs, slice(10 - max(n_trim, 0)))


@each_kind
@pytest.mark.parametrize("head_dim", [8, 6])
@pytest.mark.parametrize("index", [[0, 1, 5, 6], [9, 0, 4, 3, 1], [], [2, 7] * 50])
def test_gather_keeps_entries_in_order_byte_for_byte(each_device, kind, head_dim, index):
    cache = filled(kind, pairs := random_pairs(each_device, head_dim))
    result = kvext.gather_kv_cache(cache, torch.tensor(index, dtype=torch.long))
    assert (result is cache) == (kind != "tuples")
    assert_holds(result, pairs, index)


@each_kind
@pytest.mark.parametrize(
    ("edit", "argument", "error", "message"),
    [
        (kvext.trim_kv_cache, 11, ValueError, "n_trim is 11, but the cache holds 10"),
        (kvext.trim_kv_cache, 1.5, TypeError, "n_trim must be an integer"),
        (kvext.gather_kv_cache, [3, 10], ValueError, r"keep_index\[1\] is 10.* 10"),
        (kvext.gather_kv_cache, [3, -1], ValueError, r"keep_index\[1\] is -1"),
        (kvext.gather_kv_cache, [[3]], ValueError, "must be 1-D"),
        (kvext.gather_kv_cache, [True], TypeError, "must hold integers"),
    ],
)
def test_a_refused_edit_changes_nothing(kind, edit, argument, error, message):
    cache = filled(kind, pairs := random_pairs())
    with pytest.raises(error, match=message):
        edit(cache, argument)
    assert_holds(cache, pairs, slice(10))


@pytest.mark.parametrize(
    ("edit", "argument"), [(kvext.trim_kv_cache, 1), (kvext.gather_kv_cache, [0])]
)
def test_a_layer_that_cannot_be_edited_correctly_is_refused_before_any_changes(edit, argument):
    config = transformers.Qwen2Config(
        num_hidden_layers=2, use_sliding_window=True, sliding_window=10, max_window_layers=1
    )
    caches = {
        "fills its sliding window of 10": transformers.DynamicCache(config=config),
        "is a StaticCache": transformers.StaticCache(CONFIG, 20),
    }
    for message, cache in caches.items():
        for index, pair in enumerate(random_pairs()):
            cache.update(*pair, index)
        with pytest.raises(ValueError, match=message):
            edit(cache, argument)
        assert cache.get_seq_length(0) == 10
    with pytest.raises(TypeError, match="past_kv must be"):
        edit(None, argument)
