"""Checks a checkpoint's tensors against its architecture, and lays them out for a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.nn.architecture import Architecture
from kvext.nn.checkpoint import Tensors
from kvext.ops.backend import Backend, Matrix

_STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp: Mlp


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    final_norm: Norm
    embedding: Matrix
    head: Matrix


def stored_dtype(architecture: Architecture, tensors: Tensors) -> torch.dtype:
    return _read(tensors, architecture.names.attention_out.format(layer=0) + ".weight").dtype


def load_weights(architecture: Architecture, tensors: Tensors, backend: Backend) -> Weights:
    return _Loader(architecture, tensors, backend).weights()


def _read(tensors: Tensors, name: str, *shape: int) -> Tensor:
    if name not in tensors:
        raise InputError(f"the checkpoint has no tensor {name}")
    tensor = tensors[name]
    if tensor.dtype not in _STORED_TYPES:
        raise InputError(f"{name} is {tensor.dtype}, but must be float32, float16 or bfloat16")
    if shape and tensor.shape != shape:
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    return tensor


class _Loader:
    def __init__(self, architecture: Architecture, tensors: Tensors, backend: Backend) -> None:
        self._arch = architecture
        self._tensors = tensors
        self._backend = backend

    def weights(self) -> Weights:
        arch, names = self._arch, self._arch.names
        surplus = names.attention_norm.format(layer=arch.n_layers) + ".weight"
        if surplus in self._tensors:
            raise InputError(
                f"the checkpoint has {surplus}, but the config has {arch.n_layers} layers"
            )
        layers = [self._layer(index) for index in range(arch.n_layers)]
        table_names = self._table_names()
        tables = {
            name: self._matrix([name], [arch.vocab_size], arch.hidden_size, biased=False)
            for name in dict.fromkeys(table_names)
        }
        embedding, head = (tables[name] for name in table_names)
        return Weights(layers, self._norm(names.final_norm), embedding, head)

    def _table_names(self) -> tuple[str, str]:
        """Of the embedding and the head. A tied pair may be stored under either name, or both."""
        names = self._arch.names.embedding, self._arch.names.head
        stored = [name for name in names if f"{name}.weight" in self._tensors]
        if not self._arch.tied_head or not stored:
            return names
        # Fine-tuning can untie the two and leave the config behind.
        if len(stored) == 2 and not torch.equal(*(self._tensors[f"{n}.weight"] for n in stored)):
            return names
        return stored[0], stored[0]

    def _layer(self, index: int) -> Layer:
        arch, names = self._arch, self._arch.names

        def matrix(role: str, parts: Sequence[str], sizes: list[int], n_inputs: int) -> Matrix:
            parts = [part.format(layer=index) for part in parts]
            return self._matrix(parts, sizes, n_inputs, biased=role in arch.biased)

        hidden = arch.hidden_size
        return Layer(
            attention_norm=self._norm(names.attention_norm.format(layer=index)),
            qkv=matrix("qkv", names.qkv, arch.qkv_sizes, hidden),
            attention_out=matrix(
                "attention_out", [names.attention_out], [hidden], arch.qkv_sizes[0]
            ),
            mlp_norm=self._norm(names.mlp_norm.format(layer=index)),
            mlp=Mlp(
                up=matrix("mlp", names.up, arch.up_sizes, hidden),
                down=matrix("mlp", [names.down], [hidden], arch.mlp_size),
            ),
        )

    def _matrix(
        self, names: Sequence[str], sizes: list[int], n_inputs: int, biased: bool
    ) -> Matrix:
        def stacked(suffix: str, *trailing: int) -> Tensor:
            parts = [
                _read(self._tensors, f"{name}.{suffix}", size, *trailing)
                for name, size in zip(names, sizes, strict=True)
            ]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self._backend.matrix(
            stacked("weight", n_inputs), stacked("bias") if biased else None
        )

    def _norm(self, name: str) -> Norm:
        weight = _read(self._tensors, f"{name}.weight", self._arch.hidden_size)
        return Norm(weight.to(self._backend.device, torch.float32, copy=True), None)
