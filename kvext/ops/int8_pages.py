"""The public kernels' int8 pages, whose scales are tensors of their own."""

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.ops.arguments import FLOATS, PAGE_AXES, check_shape, check_type, refuse_any
from kvext.ops.backend import Int8Pages
from kvext.ops.native import Kernels


def paired(
    k_pages: Tensor,
    v_pages: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    may_have_layers: bool = False,
) -> tuple[Int8Pages, Int8Pages] | None:
    """Return int8 K and V with their scales, or None if the pages are not int8."""
    scales = {"k_scales": k_scales, "v_scales": v_scales}
    for name, own in scales.items():
        if own is None and k_pages.dtype == torch.int8:
            raise InputError(f"k_pages is torch.int8, so {name} must be given")
        if own is not None and k_pages.dtype != torch.int8:
            raise InputError(f"{name} is only for int8 pages, but k_pages is {k_pages.dtype}")
    if k_scales is None or v_scales is None:
        return None
    has_layers = may_have_layers and k_pages.dim() > len(PAGE_AXES)
    names = ("n_layers", *PAGE_AXES) if has_layers else PAGE_AXES
    check_type("k_pages", k_pages, torch.int8)
    check_shape("k_pages", k_pages, dict.fromkeys(names), k_pages.device)
    axes = dict(zip(names, k_pages.shape, strict=True))
    check_type("v_pages", v_pages, torch.int8)
    check_shape("v_pages", v_pages, axes, k_pages.device)
    del axes["head_dim"]
    for name, own in ("k_scales", k_scales), ("v_scales", v_scales):
        check_type(name, own, torch.float32)
        check_shape(name, own, axes, k_pages.device)
    return Int8Pages(k_pages, k_scales[..., None]), Int8Pages(v_pages, v_scales[..., None])


def append(
    queue: Kernels, pages: tuple[Int8Pages, Int8Pages], k: Tensor, v: Tensor, slots: Tensor
) -> None:
    """Round K and V into their slots with the decoder's kernel, which here rotates nothing."""
    codes = pages[0].codes
    n_pages, n_kv_heads, page_size, head_dim = codes.shape
    axes = {"n_tokens": None, "n_kv_heads": n_kv_heads, "head_dim": head_dim}
    check_type("k", k, *FLOATS)
    check_type("v", v, k.dtype)
    check_shape("k", k, axes, codes.device)
    check_shape("slots", slots, {"n_tokens": len(k)}, codes.device)
    if codes.is_cpu:
        _check_in_pool("slots", slots, n_pages * page_size)
        _check_distinct("slots", slots[slots >= 0])
        k = k.float()
        v = v.float()
    no_rotation = k.new_empty(len(k), 2, 0, dtype=torch.float32)
    queue.rope_append(*pages, k.new_zeros(k.shape), k, v, slots, no_rotation)


def compact(pages: tuple[Int8Pages, Int8Pages], src_slots: Tensor, dst_slots: Tensor) -> None:
    """Move codes and scales with torch, because the kernel moves only whole 16-byte pieces."""
    codes = pages[0].codes
    page_size = codes.shape[-2]
    n_slots = codes.shape[-4] * page_size
    check_shape("src_slots", src_slots, {"n_moves": None}, codes.device)
    check_shape("dst_slots", dst_slots, {"n_moves": len(src_slots)}, codes.device)
    parts = (*pages[0], *pages[1])
    for name, part in zip(("k_pages", "k_scales", "v_pages", "v_scales"), parts, strict=True):
        if any(size > 1 and not part.stride(axis) for axis, size in enumerate(part.shape)):
            raise InputError(f"{name} is an expanded tensor, which cannot be written to")
    slots = torch.stack([src_slots, dst_slots]).long()
    is_move = ((slots >= 0) & (slots < n_slots)).all(0)
    if codes.is_cpu:
        _check_in_pool("src_slots", src_slots, n_slots)
        _check_in_pool("dst_slots", dst_slots, n_slots)
        _check_distinct("dst_slots", dst_slots[is_move])
    if not len(src_slots) or not n_slots:
        return
    # Dropping the skipped moves would wait for the GPU. So each repeats a real move or, if there
    # is none, copies slot 0 onto itself.
    real = slots.index_select(1, is_move.int().argmax(0, keepdim=True)) * is_move.any()
    slots = slots.where(is_move, real)
    from_page, to_page = slots // page_size
    from_offset, to_offset = slots % page_size
    for part in parts:
        part[..., to_page, :, to_offset, :] = part[..., from_page, :, from_offset, :]


def _check_in_pool(name: str, slots: Tensor, n_slots: int) -> None:
    refuse_any(name, slots, slots.long() >= n_slots, f"the pool has {n_slots} slots")


def _check_distinct(name: str, slots: Tensor) -> None:
    values, counts = slots.unique(return_counts=True)
    if repeated := values[counts > 1].tolist():
        raise InputError(f"{name} holds {repeated[0]} twice, but a slot can be written only once")
