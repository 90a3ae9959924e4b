"""Causal attention for many new tokens, through torch's scaled_dot_product_attention."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvext.ops.overrides import overriding

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

T = TypeVar("T")

_WIDEST_FLASH_HEAD = 256
# Torch's SDPA flags apply to the whole process, so only one thread may change them at a time.
_flags_lock = threading.RLock()


def without_cudnn(q: Tensor, work: Callable[[], T]) -> T:
    """Call `work` while SDPA avoids cuDNN, unless the caller has turned all other kernels off.

    Torch prefers cuDNN on an H100, but cuDNN builds a new plan for each new length.
    """
    if not q.is_cuda or torch.compiler.is_compiling():
        return work()
    flags = torch.backends.cuda
    with _flags_lock:
        was_enabled = flags.cudnn_sdp_enabled()
        has_other = (
            flags.flash_sdp_enabled()
            or flags.mem_efficient_sdp_enabled()
            or flags.math_sdp_enabled()
        )
        return overriding(
            lambda: flags.enable_cudnn_sdp(was_enabled and not has_other),
            lambda: flags.enable_cudnn_sdp(was_enabled),
            work,
        )


@functools.cache
def lower_right_bias() -> Callable[[int, int], "CausalBias"]:
    """Import torch's `causal_lower_right` on first use.

    The import takes a second, which a program without a GPU need not spend.
    """
    from torch.nn.attention.bias import causal_lower_right

    return causal_lower_right


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, seen: Tensor | None = None
) -> Tensor:
    """Attend causally, where the queries are the last tokens of the keys.

    q, k and v are [batch, heads, tokens, head_dim]. The mask `seen` replaces the causal rule, and
    prevents SDPA from using its flash kernel.
    """
    n_queries, n_keys = q.shape[2], k.shape[2]
    # The causal kernels mask before they scale, which works only for a positive scale.
    is_positive = scale is None or scale > 0
    is_square = seen is None and is_positive and n_queries == n_keys
    can_flash = seen is None and is_positive and q.is_cuda and n_queries > 0
    if seen is None and not is_square:
        if can_flash:
            # Set the sizes afterwards, or the constructor allocates a host tensor of that shape.
            seen = bias = lower_right_bias()(0, 0)
            bias.seq_len_q, bias.seq_len_kv = n_queries, n_keys
        else:
            seen = q.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries)
    if q.is_cuda and not (can_flash and q.itemsize == 2 and q.shape[3] <= _WIDEST_FLASH_HEAD):
        # The memory-efficient kernel has no grouped-query mode, so repeat the KV heads. They are
        # copied, not expanded: with a stride of 0, the kernel reads the wrong row of the mask when
        # its last tile holds one query.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return without_cudnn(
        q,
        lambda: scaled_dot_product_attention(
            q, k, v, seen, is_causal=is_square, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        ),
    )
