"""A model's weights, laid out for its device."""

from dataclasses import dataclass

from torch import Tensor

from kvext.ops.backend import Matrix


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width] float32
    bias: Tensor | None


@dataclass(frozen=True)
class Mlp:
    up: Matrix  # gates first
    down: Matrix


@dataclass(frozen=True)
class Experts:
    router: Matrix
    mlps: list[Mlp]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: list[Norm]  # none, or q's and k's
    attention_out: Matrix
    mlp_norm: Norm
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    final_norm: Norm
    embedding: Matrix
    positions: Matrix | None
    head: Matrix
