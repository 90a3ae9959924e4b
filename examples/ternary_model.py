"""A hand-written model with ternary weights, before and after it is given a kvext cache."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, silu

import kvext


@dataclass
class Config:
    vocab_size: int = 256
    n_layers: int = 2
    n_heads: int = 8
    n_kv_heads: int = 2
    head_dim: int = 16
    max_seq_len: int = 512


class TernaryLinear(nn.Module):
    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randint(-1, 2, (n_outputs, n_inputs)).to(torch.int8))
        self.scale = 2 / n_inputs**0.5

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.to(x.dtype)) * self.scale


def rotate(x: Tensor, start: int) -> Tensor:
    half = x.shape[3] // 2
    positions = torch.arange(start, start + x.shape[2], device=x.device)
    angles = positions[:, None] * 1e4 ** (-torch.arange(half, device=x.device) / half)
    a, b = x.chunk(2, 3)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], 3)


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        width = c.n_heads * c.head_dim
        self.heads = c.n_heads, c.n_kv_heads, c.n_kv_heads
        self.qkv = TernaryLinear(width, sum(self.heads) * c.head_dim)
        self.out = TernaryLinear(width, width)
        self.up, self.down = TernaryLinear(width, 2 * width), TernaryLinear(2 * width, width)
        self.norm = nn.RMSNorm(width)

    def forward(self, x: Tensor, cache: kvext.PagedLayer | None) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(2, (sum(self.heads), -1))
        q, k, v = qkv.transpose(1, 2).split(self.heads, 1)
        if cache is None:  # before
            q, k = rotate(q, 0), rotate(k, 0)
            attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:  # after
            q, k = rotate(q, cache.seq_len), rotate(k, cache.seq_len)
            attended = cache.attend(q, k, v)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(silu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.n_heads * config.head_dim
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.head = TernaryLinear(width, config.vocab_size)

    def forward(self, tokens: Tensor, kv_caches: list[kvext.PagedLayer] | None = None) -> Tensor:
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, kv_caches[index] if kv_caches else None)
        return self.head(x)


@torch.no_grad()
def generate_without_cache(model: Model, tokens: Tensor, max_new_tokens: int) -> Tensor:
    for _ in range(max_new_tokens):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(2)], 1)
    return tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    model, prompt = Model(Config()), torch.randint(256, (2, 200))
    start = time.perf_counter()
    before = generate_without_cache(model, prompt, 64)
    middle = time.perf_counter()
    after = kvext.generate(model, prompt, 64, temperature=0)
    print(f"before {middle - start:.2f} s, after {time.perf_counter() - middle:.2f} s")
    print("equal tokens:", torch.equal(before, after))
