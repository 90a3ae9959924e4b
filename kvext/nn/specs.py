"""The records in which a layer declares its weights and its cache.

The loader, the LoRA reader and the GGUF reader all walk these, and know no kind of layer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from kvext.ops.blocks import Role
from kvext.ops.quantized import Weight


class MatrixSpec(NamedTuple):
    """A matrix whose outputs are one or more parts, such as q, k and v."""

    names: Sequence[str]  # of a tensor for each part, or of one tensor for them all
    parts: Sequence[int]  # the number of outputs in each
    n_inputs: int
    role: Role = Role.LAYER  # decides how many bits it keeps if the model is quantised
    n_sensitive: int = 0  # that many of its last outputs keep 6 bits or more
    is_sensitive_near_ends: bool = False  # in the first and the last fifth of the layers
    reorder: Callable[[Weight], Weight] | None = None  # sorts the stored outputs into their parts
    n_experts: int = 0  # if not 0, each expert has such a matrix, and they are loaded end to end

    @property
    def tensors(self) -> list[tuple[str, int]]:
        """The name and the number of outputs of each stored tensor."""
        if len(self.names) == 1:
            return [(self.names[0], sum(self.parts))]
        return list(zip(self.names, self.parts, strict=False))


class NormSpec(NamedTuple):
    """A norm with stored weights. In a model that uses LayerNorm, it also has a bias."""

    name: str
    width: int


class FixedNormSpec(NamedTuple):
    """A norm whose weights are not stored, because they are all one constant."""

    width: int
    gain: float = 1.0


class VectorSpec(NamedTuple):
    """A small tensor that a kernel takes in float32."""

    name: str  # the whole name
    shape: tuple[int, ...]
    convert: Callable[[Tensor], Tensor] | None = None  # from the stored form to the kernel's


class ScalarSpec(NamedTuple):
    """A stored number that a kernel takes by value."""

    name: str  # the whole name


# The layer chooses the keys. It finds its loaded weights under the same ones.
Specs = dict[str, MatrixSpec | NormSpec | FixedNormSpec | VectorSpec | ScalarSpec]


class KvCache(NamedTuple):
    """The K and V that an attention layer keeps for each token."""

    window: int  # 0 keeps every token
    n_kv_heads: int
    head_dim: int


class StateCache(NamedTuple):
    """The state that a recurrent layer keeps for each row."""

    n_cells: int  # a cell is `kvext.ops.backend.CELL` floats
