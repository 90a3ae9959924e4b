"""Checks a checkpoint's tensors against its architecture, and lays them out for a device."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from kvext.errors import InputError
from kvext.nn.architecture import Architecture, Checkpoint
from kvext.nn.weights import Experts, Layer, Mlp, Norm, Weights
from kvext.ops.backend import Backend, Matrix
from kvext.ops.blocks import Role
from kvext.ops.quantized import Weight, dense, stacked

_STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.architecture.layout.attention_out.format(layer=0)
    return _read_weight(checkpoint, f"{name}.weight").dtype


def load_weights(checkpoint: Checkpoint, backend: Backend) -> Weights:
    weights = _Loader(checkpoint, backend).weights()
    # glibc would keep the freed scratch memory, which for a small model is as much as its weights.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return weights


def _stored_name(checkpoint: Checkpoint, name: str) -> str | None:
    spellings = name, checkpoint.architecture.layout.optional_prefix + name
    return next((spelling for spelling in spellings if spelling in checkpoint.tensors), None)


def _read(checkpoint: Checkpoint, name: str, *shape: int) -> Tensor:
    return dense(_read_weight(checkpoint, name, *shape))


def _read_weight(checkpoint: Checkpoint, name: str, *shape: int) -> Weight:
    if (stored := _stored_name(checkpoint, name)) is None:
        raise InputError(f"the checkpoint has no tensor {name}")
    tensor = checkpoint.tensors[stored]
    if tensor.dtype not in _STORED_TYPES:
        raise InputError(f"{stored} is {tensor.dtype}, but must be float32, float16 or bfloat16")
    if shape and tensor.shape != shape:
        raise InputError(
            f"{stored} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    return tensor


def _ungroup_qkv(arch: Architecture, outputs: Tensor) -> Tensor:
    heads = outputs.unflatten(0, (arch.n_kv_heads, -1, arch.head_dim))
    return torch.cat([part.flatten(0, 2) for part in heads.tensor_split([-2, -1], 1)])


def _gates_first(arch: Architecture, outputs: Tensor) -> Tensor:
    return torch.cat([outputs[0::2], outputs[1::2]])


class _Loader:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint = checkpoint
        self._arch = checkpoint.architecture
        self._layout = checkpoint.architecture.layout
        self._backend = backend

    def weights(self) -> Weights:
        arch, layout = self._arch, self._layout
        if self._has(surplus := layout.attention_norm.format(layer=arch.n_layers)):
            raise InputError(
                f"the checkpoint has {surplus}, but the config has {arch.n_layers} layers"
            )
        # It shows only on a terminal, and only once a load has taken a while.
        with tqdm(range(arch.n_layers), "Loading", unit="layer", delay=2, disable=None) as indices:
            layers = [self._layer(index) for index in indices]
        embedding_name, head_name = self._table_names()
        bias = None
        if "head" in arch.biased:
            bias = _read(self._checkpoint, f"{layout.head}.bias", arch.vocab_size)
        head = self._table(head_name, arch.vocab_size, bias)
        return Weights(
            layers=layers,
            final_norm=self._norm(layout.final_norm, arch.hidden_size),
            embedding=head
            if embedding_name == head_name
            else self._table(embedding_name, arch.vocab_size),
            positions=self._table(layout.positions, arch.context_length)
            if layout.positions
            else None,
            head=head,
        )

    def _has(self, name: str) -> bool:
        return _stored_name(self._checkpoint, f"{name}.weight") is not None

    def _table_names(self) -> tuple[str, str]:
        """Of the embedding and the head. A tied pair may be stored under either name, or both."""
        names = self._layout.embedding, self._layout.head
        stored = [name for name in names if self._has(name)]
        if not self._arch.tied_head or not stored:
            return names
        # Fine-tuning can untie the two and leave the config behind.
        tables = (_read(self._checkpoint, f"{name}.weight") for name in stored)
        return names if len(stored) == 2 and not torch.equal(*tables) else (stored[0], stored[0])

    def _table(self, name: str, n_rows: int, bias: Tensor | None = None) -> Matrix:
        weight = _read_weight(self._checkpoint, f"{name}.weight", n_rows, self._arch.hidden_size)
        return self._backend.matrix(stacked([weight]), bias, Role.TABLE)

    def _layer(self, index: int) -> Layer:
        arch, layout, hidden = self._arch, self._layout, self._arch.hidden_size

        def named(*names: str, expert: int = 0) -> list[str]:
            return [name.format(layer=index, expert=expert) for name in names]

        def mlp(expert: int) -> Mlp:
            reorder = _gates_first if layout.interleaved_gates else None
            return Mlp(
                self._matrix(
                    "mlp", named(*layout.up, expert=expert), arch.up_sizes, hidden, reorder
                ),
                self._matrix("mlp", named(layout.down, expert=expert), [hidden], arch.mlp_size),
            )

        def experts() -> Experts:
            router = self._matrix("router", named(layout.router), [arch.n_experts], hidden)
            return Experts(router, [mlp(expert) for expert in range(arch.n_experts)])

        attention_norm, mlp_norm = named(layout.attention_norm, layout.mlp_norm)
        ungroup = _ungroup_qkv if layout.grouped_qkv else None
        heads = arch.heads(index)
        return Layer(
            attention_norm=self._norm(attention_norm, hidden),
            qkv=self._matrix("qkv", named(*layout.qkv), heads.qkv_sizes, hidden, ungroup),
            qk_norms=[self._norm(name, heads.head_dim) for name in named(*layout.qk_norms)],
            attention_out=self._matrix(
                "attention_out", named(layout.attention_out), [hidden], heads.qkv_sizes[0]
            ),
            mlp_norm=self._norm(mlp_norm, hidden),
            mlp=experts() if arch.n_experts else mlp(0),
        )

    def _matrix(
        self,
        role: str,
        names: Sequence[str],
        sizes: list[int],
        n_inputs: int,
        reorder: Callable[[Architecture, Tensor], Tensor] | None = None,
    ) -> Matrix:
        """Outputs of those sizes, from a tensor for each or from one for all."""

        def weight(name: str, size: int) -> Weight:
            if self._layout.transposed:
                return _read(self._checkpoint, f"{name}.weight", n_inputs, size).T
            return _read_weight(self._checkpoint, f"{name}.weight", size, n_inputs)

        def bias(name: str, size: int) -> Tensor:
            return _read(self._checkpoint, f"{name}.bias", size)

        def parts(read: Callable[[str, int], Weight]) -> list[Weight]:
            found = list(map(read, names, sizes if names[1:] else [sum(sizes)]))
            return [reorder(self._arch, dense(found[0]))] if reorder else found

        offsets = torch.cat(list(map(dense, parts(bias)))) if role in self._arch.biased else None
        # Rounding V to 4 bits costs the most accuracy for its bytes.
        n_sensitive = sizes[-1] if role == "qkv" else 0
        kind = Role.ROUTER if role == "router" else Role.LAYER
        return self._backend.matrix(stacked(parts(weight)), offsets, kind, n_sensitive)

    def _norm(self, name: str, width: int) -> Norm:
        def part(suffix: str) -> Tensor:
            stored = _read(self._checkpoint, f"{name}.{suffix}", width)
            return stored.to(self._backend.device, torch.float32, copy=True)

        return Norm(part("weight"), part("bias") if self._arch.layer_norm else None)
