"""Reads the tensors that a model's layers declare, checks them, and lays them out for a device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from kvext.errors import InputError
from kvext.nn.architecture import Checkpoint
from kvext.nn.specs import FixedNormSpec, MatrixSpec, NormSpec, ScalarSpec, VectorSpec
from kvext.nn.weights import InputTables, LayerWeights, Norm, Weights
from kvext.ops.backend import Backend, Matrix
from kvext.ops.blocks import Role, n_panels_of
from kvext.ops.native import PANEL_WIDTH
from kvext.ops.quantized import Weight, dense, stacked
from kvext.system.memory import trim_heap

_STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the type of the checkpoint's matrices, going by the first attention layer's."""
    name = checkpoint.names.attention_out.format(layer=min(checkpoint.architecture.kv_caches))
    return _read_weight(checkpoint, f"{name}.weight").dtype


def load_weights(checkpoint: Checkpoint, backend: Backend) -> Weights:
    weights = _Loader(checkpoint, backend).weights()
    trim_heap()  # for a small model, the freed scratch memory is as much as its weights
    return weights


def _stored_name(checkpoint: Checkpoint, name: str) -> str | None:
    spellings = name, checkpoint.names.optional_prefix + name
    return next((spelling for spelling in spellings if spelling in checkpoint.tensors), None)


def _read_weight(checkpoint: Checkpoint, name: str, *shape: int) -> Weight:
    """Return a tensor as it is stored, perhaps quantised. Check its shape if one is given."""
    if (stored := _stored_name(checkpoint, name)) is None:
        raise InputError(f"the checkpoint has no tensor {name}")
    tensor = checkpoint.tensors[stored]
    if tensor.dtype not in _STORED_TYPES:
        raise InputError(f"{stored} is {tensor.dtype}, but must be float32, float16 or bfloat16")
    if len(shape) == 3 and isinstance(tensor, Tensor) and tensor.ndim == 2:
        tensor = tensor[:, None]  # GGUF drops the middle axis of a convolution's weight
    if len(shape) == 2 and shape[0] == 1 and isinstance(tensor, Tensor) and tensor.ndim == 1:
        tensor = tensor[None]  # and the first axis of a matrix that has one output
    if shape and tensor.shape != shape:
        raise InputError(
            f"{stored} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    return tensor


def _read_parts(spec: MatrixSpec, layer: int, read: Callable[[str, int], Weight]) -> list[Weight]:
    """Return a matrix's weights or biases, in the order in which they are stacked.

    `read` takes a tensor's name without its suffix, and its number of outputs.
    """
    found: list[Weight] = []
    for expert in range(spec.n_experts or 1):
        parts = [read(name.format(layer=layer, expert=expert), n) for name, n in spec.tensors]
        if spec.reorder:
            parts = list(map(spec.reorder, parts))
        found += _in_whole_panels(parts) if spec.n_experts else parts
    return found


def _in_whole_panels(parts: list[Weight]) -> list[Weight]:
    """Pad an expert's weight or bias with copies of its first output, up to a panel's end.

    The kernels compute those outputs, and never store them.
    """
    n_outputs = sum(map(len, parts))
    n_more = n_panels_of(n_outputs) * PANEL_WIDTH - n_outputs
    if not n_more:
        return parts
    return [*parts, parts[0][torch.zeros(n_more, dtype=torch.int64, device="cpu")]]


class _Joiner:
    """Concatenates matrices in one buffer, so each result is valid only until the next call.

    With a new buffer for each matrix, page faults would take a sixth of a load's time.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, parts: list[Tensor]) -> Tensor:
        dtype = functools.reduce(torch.promote_types, [part.dtype for part in parts])
        n_bytes = sum(map(Tensor.numel, parts)) * dtype.itemsize
        if n_bytes > len(self._buffer):
            self._buffer = torch.empty(n_bytes, dtype=torch.uint8, device="cpu")
        return torch.cat(parts, out=self._buffer[:n_bytes].view(dtype).view(-1, parts[0].shape[1]))


class _Loader:
    """Loads one checkpoint for one back end."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint = checkpoint
        self._arch = checkpoint.architecture
        self._names = checkpoint.names
        self._backend = backend
        self._join = _Joiner()

    def weights(self) -> Weights:
        arch = self._arch
        names = self._names
        surplus = names.mixer_norm.format(layer=arch.n_layers)
        if self._has(surplus):
            raise InputError(
                f"the checkpoint has {surplus}, but the config has {arch.n_layers} layers"
            )
        # The bar shows only on a terminal, and only once a load has taken a while.
        with tqdm(range(arch.n_layers), "Loading", unit="layer", delay=2, disable=None) as indices:
            layers = [self._layer(index) for index in indices]
        self._join = _Joiner()  # Free the old buffer before the embedding and the head load.
        embedding_name, head_name = self._table_names()
        bias = self._read(f"{names.head}.bias", arch.vocab_size) if "head" in arch.biased else None
        head = self._table(head_name, arch.vocab_size, bias)
        is_tied = embedding_name == head_name
        positions = names.positions
        return Weights(
            layers=layers,
            final_norm=self._norm(names.final_norm, arch.hidden_size),
            embedding=head if is_tied else self._table(embedding_name, arch.vocab_size),
            positions=self._table(positions, arch.context_length) if positions else None,
            head=head,
            input_tables=self._input_tables(),
        )

    def _layer(self, index: int) -> LayerWeights:
        device = self._backend.device
        loaded = LayerWeights()
        specs = self._arch.layers[index].declare(self._names, self._arch.hidden_size)
        for key, spec in specs.items():
            match spec:
                case MatrixSpec():
                    loaded.matrices[key] = self._matrix(spec, index, key in self._arch.biased)
                case NormSpec(name, width):
                    loaded.norms[key] = self._norm(name.format(layer=index), width)
                case FixedNormSpec(width, gain):
                    gains = torch.full([width], gain, dtype=torch.float32, device=device)
                    loaded.norms[key] = Norm(gains, None)
                case VectorSpec(name, shape, convert):
                    vector = self._read(name.format(layer=index), *shape)
                    vector = vector.to(torch.float32, copy=True)
                    loaded.vectors[key] = (convert(vector) if convert else vector).to(device)
                case ScalarSpec(name):
                    loaded.scalars[key] = float(self._read(name.format(layer=index), 1))
        return loaded

    def _matrix(self, spec: MatrixSpec, layer: int, has_bias: bool) -> Matrix:
        def weight(name: str, n_outputs: int) -> Weight:
            if self._names.transposed:
                return self._read(f"{name}.weight", spec.n_inputs, n_outputs).T
            return _read_weight(self._checkpoint, f"{name}.weight", n_outputs, spec.n_inputs)

        def bias(name: str, n_outputs: int) -> Weight:
            return self._read(f"{name}.bias", n_outputs)

        biases = torch.cat(list(map(dense, _read_parts(spec, layer, bias)))) if has_bias else None
        weights = stacked(_read_parts(spec, layer, weight), self._join)
        n_layers = self._arch.n_layers
        is_near_an_end = min(layer, n_layers - 1 - layer) < n_layers // 5
        role = Role.SENSITIVE if spec.is_sensitive_near_ends and is_near_an_end else spec.role
        return self._backend.matrix(weights, biases, role, spec.n_sensitive)

    def _norm(self, name: str, width: int) -> Norm:
        def part(suffix: str, offset: float = 0) -> Tensor:
            stored = self._read(f"{name}.{suffix}", width)
            return (stored.float() + offset).to(self._backend.device)

        bias = part("bias") if self._arch.layer_norm else None
        return Norm(part("weight", self._names.norm_offset), bias)

    def _table_names(self) -> tuple[str, str]:
        """Return the names to load as the embedding and as the head.

        A tied pair may be stored under either name, or under both.
        """
        names = self._names.embedding, self._names.head
        stored = [name for name in names if self._has(name)]
        if not self._arch.tied_head or not stored:
            return names
        # Fine-tuning can untie the two, and leave a config that still says they are tied.
        tables = (self._read(f"{name}.weight") for name in stored)
        if len(stored) == 2 and not torch.equal(*tables):
            return names
        return stored[0], stored[0]

    def _table(self, name: str, n_rows: int, bias: Tensor | None = None) -> Matrix:
        weight = _read_weight(self._checkpoint, f"{name}.weight", n_rows, self._arch.hidden_size)
        return self._backend.matrix(stacked([weight]), bias, Role.TABLE)

    def _input_tables(self) -> InputTables | None:
        arch = self._arch
        if (inputs := arch.layers[0].inputs) is None:
            return None
        name = f"{self._names.input_table}.weight"
        table = _read_weight(self._checkpoint, name)
        width = inputs.n_layers * inputs.size
        if tuple(table.shape[1:]) != (width,) or len(table) < arch.vocab_size:
            implied = [arch.vocab_size, width]
            raise InputError(
                f"{name} has shape {list(table.shape)}, but the config implies {implied}"
            )
        projection = MatrixSpec([self._names.input_projection], [width], arch.hidden_size)
        return InputTables(
            self._backend.matrix(stacked([table[: arch.vocab_size]]), None, Role.TABLE),
            self._matrix(projection, layer=0, has_bias=False),
            self._norm(self._names.input_norm, inputs.size),
        )

    def _has(self, name: str) -> bool:
        return _stored_name(self._checkpoint, f"{name}.weight") is not None

    def _read(self, name: str, *shape: int) -> Tensor:
        return dense(_read_weight(self._checkpoint, name, *shape))
