"""Rows of random float16 K/V, both dense and in shuffled pages."""

from typing import NamedTuple

import torch

PAGE_SIZE, N_KV_HEADS = 16, 8


class Shape(NamedTuple):
    batch: int
    context: int
    head_dim: int

    @property
    def n_bytes(self) -> int:
        return self.batch * self.context * 2 * N_KV_HEADS * self.head_dim * 2


class Pool:
    def __init__(self, shape: Shape, device: str) -> None:
        batch, context, head_dim = shape
        n_pages, self.shape = batch * context // PAGE_SIZE, shape
        size = 2, n_pages, N_KV_HEADS, PAGE_SIZE, head_dim
        self.pages = torch.empty(size, dtype=torch.float16, device=device).uniform_(-2, 2)
        self.table = torch.randperm(n_pages, dtype=torch.int32, device=device).view(batch, -1)
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=device)
        self.slots = (self.table[..., None] * PAGE_SIZE + offsets).view(batch, context)
        self.lengths = torch.full((batch,), context, dtype=torch.int32, device=device)

    def at(self, slots: torch.Tensor) -> torch.Tensor:
        """[2, n_slots, n_kv_heads, head_dim]"""
        return self.pages[:, slots // PAGE_SIZE, :, slots % PAGE_SIZE].transpose(0, 1)

    def dense(self) -> torch.Tensor:
        """[2, batch, n_kv_heads, context, head_dim]"""
        return self.pages[:, self.table].transpose(2, 3).flatten(3, 4).contiguous()
