"""Paged append, gather-compact and attention, on CPU and CUDA tensors."""

from kvext.ops import library as library
from kvext.ops.kernels import append, compact, decode_attention, paged_attention

__all__ = ["append", "compact", "decode_attention", "paged_attention"]
