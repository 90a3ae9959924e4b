"""Trims and gathers any of the usual KV caches. Every check comes before any change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvext.checks import INT32_MAX, checked_index, checked_int
from kvext.errors import InputError
from kvext.integrations.layer_storage import LayerStorage
from kvext.integrations.paged_cache import PagedCache, PagedLayer

# These classes of transformers hold no state but K and V, so they can be edited correctly.
_EDITABLE = {
    "Cache",
    "DynamicCache",
    "CacheLayerMixin",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
}


class _Dense(NamedTuple):
    """Edits a layer that holds plain tensors, with the same methods as a `LayerStorage`."""

    k: Tensor
    v: Tensor
    store: Callable[[Tensor, Tensor], None]  # puts an edited K and V into the cache
    window: int | None = None

    @property
    def length(self) -> int:
        return self.k.shape[-2]

    def truncate(self, length: int) -> None:
        self.store(self.k[..., :length, :], self.v[..., :length, :])

    def gather(self, index: Tensor) -> None:
        k = self.k.index_select(-2, index.to(self.k.device))
        v = self.v.index_select(-2, index.to(self.v.device))
        self.store(k, v)


def trim_kv_cache(past_kv: Any, n_trim: int) -> Any:
    """Drop the last `n_trim` entries. An object changes in place; tuples come back new."""
    n_trim = max(0, checked_int("n_trim", n_trim, low=-INT32_MAX))
    layers, result = _layers_of(past_kv, is_edited=n_trim > 0)
    length = _length(layers)
    if n_trim > length:
        raise InputError(f"n_trim is {n_trim}, but the cache holds {length} entries")
    if n_trim == 0:
        return result()
    for layer in layers:
        layer.truncate(layer.length - n_trim)
    return result()


def gather_kv_cache(past_kv: Any, keep_index: Any) -> Any:
    """Keep those entries, in that order. An object changes in place; tuples come back new."""
    layers, result = _layers_of(past_kv, is_edited=True)
    index = torch.from_numpy(checked_index("keep_index", keep_index, _length(layers)))
    for layer in layers:
        if isinstance(layer, _Dense) and layer.window and len(index) >= layer.window:
            raise InputError(
                f"keep_index has {len(index)} entries, which would fill "
                f"a layer's sliding window of {layer.window}"
            )
    for layer in layers:
        layer.gather(index)
    return result()


def _length(layers: list[LayerStorage | _Dense]) -> int:
    return min((layer.length for layer in layers), default=0)


def _layers_of(cache: Any, is_edited: bool) -> tuple[list[Any], Callable[[], Any]]:
    """Return the layers that hold anything, and a function that returns the edited cache."""
    if isinstance(cache, PagedCache | list | tuple):
        if len(cache) and all(isinstance(layer, PagedLayer) for layer in cache):
            # A layer that is in the list twice must be edited only once.
            return [layer.storage for layer in dict.fromkeys(cache)], lambda: cache
        return _layers_of_pairs(list(cache))
    if not (hasattr(cache, "layers") or hasattr(cache, "key_cache")):
        raise TypeError(
            "past_kv must be a PagedCache, a KvextCache, a DynamicCache or tuples of (k, v), "
            f"not {type(cache).__name__}"
        )
    if not is_edited:
        return [], lambda: cache
    _require_editable("past_kv", cache)
    if hasattr(cache, "layers"):
        layers = [_layer_of(f"layer {i} of past_kv", layer) for i, layer in enumerate(cache.layers)]
    else:
        layers = [_older_layer(cache, index) for index in range(len(cache.key_cache))]
    return [layer for layer in layers if layer is not None], lambda: cache


def _layers_of_pairs(pairs: list[Any]) -> tuple[list[_Dense], Callable[[], Any]]:
    def layer(index: int, pair: Any) -> _Dense:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(_has_tokens(x) for x in pair)):
            raise TypeError(
                f"layer {index} of past_kv must be a pair (k, v) of [..., tokens, head_dim] tensors"
            )
        lengths = [x.shape[-2] for x in pair]
        if lengths[0] != lengths[1]:
            raise InputError(f"layer {index} of past_kv has k and v of lengths {lengths}")
        return _Dense(pair[0], pair[1], lambda k, v: pairs.__setitem__(index, (k, v)))

    layers = [layer(index, pair) for index, pair in enumerate(pairs)]
    return layers, lambda: tuple(map(tuple, pairs))


def _layer_of(name: str, layer: Any) -> LayerStorage | _Dense | None:
    _require_editable(name, layer)
    paged = getattr(layer, "paged", None)
    if isinstance(paged, PagedLayer):
        return paged.storage if paged.storage.pages else None
    if not _has_tokens(getattr(layer, "keys", None)):
        return None
    window = getattr(layer, "sliding_window", None)
    if window and (length := layer.get_seq_length()) >= window:
        raise InputError(
            f"{name} has seen {length} tokens, which fills its sliding window of {window}, "
            "so the earliest are gone: a KvextCache keeps them"
        )

    def store(k: Tensor, v: Tensor) -> None:
        layer.keys, layer.values = k, v
        _set_counts(layer, k.shape[-2])

    return _Dense(layer.keys, layer.values, store, window)


def _older_layer(cache: Any, index: int) -> _Dense | None:
    """Return a layer of an older DynamicCache, which has a list of keys and one of values."""

    def store(k: Tensor, v: Tensor) -> None:
        cache.key_cache[index], cache.value_cache[index] = k, v
        _set_counts(cache, k.shape[-2])

    k, v = cache.key_cache[index], cache.value_cache[index]
    return _Dense(k, v, store) if _has_tokens(k) else None


def _has_tokens(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim >= 2


def _set_counts(holder: Any, length: int) -> None:
    for name in {"cumulative_length", "_seen_tokens", "seen_tokens"} & vars(holder).keys():
        setattr(holder, name, length)


def _require_editable(name: str, holder: Any) -> None:
    for kind in type(holder).__mro__:
        if kind.__module__.startswith("transformers.") and kind.__name__ not in _EDITABLE:
            raise InputError(
                f"{name} is a {type(holder).__name__}, which cannot be edited correctly: "
                "use a DynamicCache or a KvextCache, on a model with attention layers alone"
            )
