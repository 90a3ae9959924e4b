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
class Layer:
    """A recurrent layer has its kernels in attention's place, and the same names around them."""

    attention_norm: Norm
    qkv: Matrix
    head_norms: dict[str, Norm]  # of "q", "k" and "v", if it has them
    vectors: list[Tensor]  # attention's sinks, or a recurrent layer's small weights
    attention_out: Matrix
    mlp_norm: Norm
    mlp: Mlp  # with a router, all the experts end to end
    router: Matrix | None
    after_norms: list[Norm]  # none, or one on each update before it joins the residual stream
    input_mlp: Mlp | None  # that its per-layer input gates
    scale: float  # of the residual stream at its end


@dataclass(frozen=True)
class InputTables:
    """What each layer's own input is made from."""

    table: Matrix
    projection: Matrix  # of the token's embedding
    norm: Norm


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    final_norm: Norm
    embedding: Matrix
    positions: Matrix | None
    head: Matrix
    input_tables: InputTables | None
