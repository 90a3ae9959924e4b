"""Undoes what llama.cpp's converter does to tensors, so that they are as the decoder needs them.

A tensor of the wrong shape is always left as it is, because the loader will refuse it by name.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvext.loading.gguf.header import Header
from kvext.nn.architecture import Architecture
from kvext.nn.layers.delta_rule import DeltaRule
from kvext.ops.quantized import Groups, Weight, dense

# Takes a model's architecture, and a tensor's name and stored form. Returns the form to load.
Restore = Callable[[Architecture, str, Weight], Weight]

_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_ROTATED = re.compile(r"blk\.\d+\.attn_[qk]\.\w+")


def as_stored(arch: Architecture, name: str, weight: Weight) -> Weight:
    return weight


def from_interleaved_rope(arch: Architecture, name: str, weight: Weight) -> Weight:
    """Reorder q and k from a rope that pairs neighbours to ours, which pairs a head's halves."""
    head_dim = arch.base_attention.head_dim
    if not _ROTATED.fullmatch(name) or len(weight) % head_dim:
        return weight
    order = torch.arange(len(weight), device="cpu").view(-1, head_dim // 2, 2)
    return weight[order.transpose(1, 2).flatten()]


def from_tiled_heads(arch: Architecture, name: str, weight: Weight) -> Weight:
    """Restore the tensors of Qwen3.5's delta rule.

    A file lists the first value head of each key head, then the second of each, and so on. The
    kernels need each key head's value heads side by side.
    """
    if not (match := _BLOCK.fullmatch(name)):
        return weight
    rule = arch.layers[int(match[1])].mixer
    if not isinstance(rule, DeltaRule):
        return weight
    n_values = rule.n_heads * rule.value_dim
    n_before_values = 2 * rule.n_key_heads * rule.key_dim
    match match[2]:
        case "attn_qkv.weight" | "ssm_conv1d.weight" if len(weight) == n_before_values + n_values:
            kept = torch.arange(n_before_values, device="cpu")
            return weight[torch.cat([kept, n_before_values + _order(rule, rule.value_dim)])]
        case "attn_gate.weight" if len(weight) == n_values:
            return weight[_order(rule, rule.value_dim)]
        case "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_dt.bias" if len(weight) == rule.n_heads:
            return weight[_order(rule, 1)]
        case "ssm_a" if len(weight) == rule.n_heads:  # it holds -exp(A_log)
            return dense(weight)[_order(rule, 1)].float().neg().log()
        case "ssm_out.weight" if tuple(weight.shape[1:]) == (n_values,):
            return _with_inputs_in_order(rule, weight)
    return weight


def _order(rule: DeltaRule, per_head: int) -> Tensor:
    """Return where a file has each item, if every value head has that many."""
    places = torch.arange(rule.n_heads * per_head, device="cpu")
    return places.view(-1, rule.n_key_heads, per_head).transpose(0, 1).flatten()


def _with_inputs_in_order(rule: DeltaRule, weight: Weight) -> Weight:
    """Reorder a matrix's inputs. If each head is made of whole groups, it stays quantised."""
    if isinstance(weight, Tensor) or rule.value_dim % weight.format.group:
        return dense(weight).to(weight.dtype)[:, _order(rule, rule.value_dim)]
    order = _order(rule, rule.value_dim // weight.format.group)
    decode_stored = weight.decode

    def decode(*stored: Tensor) -> Groups:
        codes, scales, offsets = decode_stored(*stored)
        offsets = None if offsets is None else offsets[:, order]
        return Groups(codes[:, order], scales[:, order], offsets)

    return replace(weight, decode=decode)


def without_blocks(header: Header, indices: range) -> Header:
    """Return the header without the tensors of those blocks."""
    prefixes = tuple(f"blk.{index}." for index in indices)
    kept = {name: entry for name, entry in header.tensors.items() if not name.startswith(prefixes)}
    return replace(header, tensors=kept)


def with_separate_qkv(header: Header, arch: Architecture) -> Header:
    """Return the header with an entry for each of q, k and v, wherever `--fuse-qkv` joined them."""
    tensors = dict(header.tensors)
    for index, attention in arch.attentions.items():
        for suffix in "weight", "bias":
            name = f"blk.{index}.attn_qkv.{suffix}"
            whole = tensors.get(name)
            if whole is None or whole.shape[0] != sum(attention.qkv_sizes):
                continue
            del tensors[name]
            start = 0
            for part, size in zip("qkv", attention.qkv_sizes, strict=True):
                tensors[f"blk.{index}.attn_{part}.{suffix}"] = whole.rows(start, size)
                start += size
    return replace(header, tensors=tensors)
