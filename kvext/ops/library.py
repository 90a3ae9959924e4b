"""Registers the public kernels as `torch.ops.kvext.*`."""

import functools
from typing import Any

import torch
from torch import Tensor

from kvext.ops import kernels

_WRITTEN_PAGES = "Tensor(a!) k_pages, Tensor(b!) v_pages"
_WRITTEN_SCALES = "Tensor(c!)? k_scales=None, Tensor(d!)? v_scales=None"
_ROWS = "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor kv_lens"
_OPTIONS = (
    "Tensor? kv_starts=None, float? scale=None, int? window=None, Tensor? sinks=None, "
    "Tensor? k_scales=None, Tensor? v_scales=None"
)


def _register(name: str, schema: str, kernel: Any, fake: Any) -> None:
    torch.library.define(f"kvext::{name}", schema)
    torch.library.impl(f"kvext::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"kvext::{name}", fake)


def _register_copy(name: str, arguments: str) -> None:
    schema = f"({_WRITTEN_PAGES}, {arguments}, *, {_WRITTEN_SCALES}) -> ()"
    _register(name, schema, getattr(kernels, name), lambda *_tensors, **_scales: None)


def _register_attention(name: str, with_lse: str, arguments: str) -> None:
    """Register an op whose `return_lse` changes its number of results.

    A schema has a fixed number. So the op is a composite, which calls the op named `with_lse`.
    """

    def fake(q: Tensor, *_tensors: Tensor, **_options: Any) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

    def composite(*tensors: Tensor, return_lse: bool = False, **options: Any) -> Any:
        out, lse = getattr(torch.ops.kvext, with_lse)(*tensors, **options)
        return (out, lse) if return_lse else out

    kernel = functools.partial(getattr(kernels, name), return_lse=True)
    _register(with_lse, f"({arguments}) -> (Tensor, Tensor)", kernel, fake)
    torch.library.define(f"kvext::{name}", f"({arguments}, bool return_lse=False) -> Any")
    torch.library.impl(f"kvext::{name}", "CompositeImplicitAutograd", composite)


_register_copy("append", "Tensor k, Tensor v, Tensor slots")
_register_copy("compact", "Tensor src_slots, Tensor dst_slots")
_register_attention("decode_attention", "_attention_with_lse", f"{_ROWS}, *, {_OPTIONS}")
_register_attention(
    "paged_attention",
    "_paged_attention_with_lse",
    f"{_ROWS}, Tensor q_starts, *, Tensor? mask=None, {_OPTIONS}",
)
