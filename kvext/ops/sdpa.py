"""Causal attention for many new tokens, through torch's scaled_dot_product_attention."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

_WIDEST_FLASH_HEAD = 256
# Torch's choice of back ends is one for the whole process, so threads must take turns to set it.
_choosing = threading.RLock()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    flags = torch.backends.cuda
    with _choosing:
        was_enabled = flags.cudnn_sdp_enabled()
        has_other = (
            flags.flash_sdp_enabled()
            or flags.mem_efficient_sdp_enabled()
            or flags.math_sdp_enabled()
        )
        try:
            flags.enable_cudnn_sdp(was_enabled and not has_other)
            yield
        finally:
            flags.enable_cudnn_sdp(was_enabled)


def unplanned(q: Tensor) -> contextlib.AbstractContextManager[None]:
    """Keeps SDPA off cuDNN, which torch prefers on an H100 and which plans for each new length."""
    is_ours_to_choose = q.is_cuda and not torch.compiler.is_compiling()
    return _without_cudnn() if is_ours_to_choose else contextlib.nullcontext()


@functools.cache
def lower_right_bias() -> Callable[[int, int], "CausalBias"]:
    """Its import takes a second, which a program that has no GPU need not spend."""
    from torch.nn.attention.bias import causal_lower_right

    return causal_lower_right


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, seen: Tensor | None = None
) -> Tensor:
    """All are [batch, heads, tokens, head_dim], and the queries are the last of the keys.

    `seen` stands in for the causal rule. It keeps SDPA from its flash kernel.
    """
    n_queries, n_keys = q.shape[2], k.shape[2]
    is_positive = scale is None or scale > 0  # a causal kernel masks before it scales
    is_square = seen is None and is_positive and n_queries == n_keys
    can_flash = seen is None and is_positive and q.is_cuda and n_queries > 0
    if seen is None and not is_square:
        if can_flash:
            # Given its sizes at the start, it would allocate a host tensor of that shape.
            seen = bias = lower_right_bias()(0, 0)
            bias.seq_len_q, bias.seq_len_kv = n_queries, n_keys
        else:
            seen = q.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries)
    if q.is_cuda and not (can_flash and q.itemsize == 2 and q.shape[3] <= _WIDEST_FLASH_HEAD):
        # The memory-efficient kernel takes no query groups. Heads are copied, not expanded: with a
        # stride of 0, it reads the wrong row of the mask when its last tile holds one query.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with unplanned(q):
        return scaled_dot_product_attention(
            q, k, v, seen, is_causal=is_square, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
