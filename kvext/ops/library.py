"""Registers the three kernels as `torch.ops.kvext.*`."""

from typing import Any

import torch
from torch import Tensor

from kvext.ops import kernels

_PAGES = "Tensor(a!) k_pages, Tensor(b!) v_pages"
_ATTENTION = (
    "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor kv_lens, *, "
    "Tensor? kv_starts=None, float? scale=None, int? window=None"
)


def _attention_with_lse(*tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    q, k_pages, v_pages, page_table, kv_lens = tensors
    result: tuple[Tensor, Tensor] = kernels.decode_attention(
        q, k_pages, v_pages, page_table, kv_lens, return_lse=True, **options
    )
    return result


def _fake_attention(q: Tensor, *_tensors: Tensor, **_options: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _decode_attention(*tensors: Tensor, return_lse: bool = False, **options: Any) -> Any:
    out, lse = torch.ops.kvext._attention_with_lse(*tensors, **options)
    return (out, lse) if return_lse else out


def _register(schema: str, kernel: Any, fake: Any = lambda *_tensors: None) -> None:
    name, arguments = schema.split("(", 1)
    torch.library.define(f"kvext::{name}", f"({arguments}")
    torch.library.impl(f"kvext::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"kvext::{name}", fake)


_register(f"append({_PAGES}, Tensor k, Tensor v, Tensor slots) -> ()", kernels.append)
_register(f"compact({_PAGES}, Tensor src_slots, Tensor dst_slots) -> ()", kernels.compact)
_register(
    f"_attention_with_lse({_ATTENTION}) -> (Tensor, Tensor)", _attention_with_lse, _fake_attention
)
# A schema has a fixed number of results, but `return_lse` changes it. So the public op is a
# composite that calls `_attention_with_lse`.
torch.library.define("kvext::decode_attention", f"({_ATTENTION}, bool return_lse=False) -> Any")
torch.library.impl("kvext::decode_attention", "CompositeImplicitAutograd", _decode_attention)
