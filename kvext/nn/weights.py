"""A model's weights, laid out for its device."""

from dataclasses import dataclass, field

from torch import Tensor

from kvext.ops.backend import Matrix


@dataclass(frozen=True)
class Norm:
    """The weights of an RMSNorm or a LayerNorm."""

    weight: Tensor  # float32 [width]
    bias: Tensor | None


@dataclass(frozen=True)
class LayerWeights:
    """One layer's weights, under the keys by which it declared them."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    norms: dict[str, Norm] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class InputTables:
    """The weights from which Gemma 4 makes each token's input for each layer."""

    table: Matrix
    projection: Matrix  # multiplies the token's embedding
    norm: Norm


@dataclass(frozen=True)
class Weights:
    """All the weights of a model."""

    layers: list[LayerWeights]
    final_norm: Norm
    embedding: Matrix
    positions: Matrix | None
    head: Matrix
    input_tables: InputTables | None
