"""Checks a checkpoint's tensors against its architecture, and lays them out for a device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from kvext.errors import InputError
from kvext.nn.architecture import LAYER, Architecture, Checkpoint, Routing
from kvext.nn.weights import InputTables, Layer, Mlp, Norm, Weights
from kvext.ops.backend import Backend, Matrix
from kvext.ops.blocks import Role, n_panels_of
from kvext.ops.native import PANEL_WIDTH
from kvext.ops.quantized import Weight, dense, stacked
from kvext.system.memory import trim_heap

_STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    arch = checkpoint.architecture
    name = arch.layout.attention_out.format(layer=[k.keeps_kv for k in arch.layers].index(True))
    return _read_weight(checkpoint, f"{name}.weight").dtype


def load_weights(checkpoint: Checkpoint, backend: Backend) -> Weights:
    weights = _Loader(checkpoint, backend).weights()
    trim_heap()  # for a small model, the freed scratch memory is as much as its weights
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
    if isinstance(tensor, Tensor) and tensor.ndim == 2 and shape[1:2] == (1,) and shape[2:]:
        tensor = tensor[:, None]  # GGUF drops a convolution's middle axis
    if shape and tensor.shape != shape:
        raise InputError(
            f"{stored} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    return tensor


def _ungroup_qkv(arch: Architecture, outputs: Weight) -> Weight:
    heads = dense(outputs).unflatten(0, (arch.n_kv_heads, -1, arch.head_dim))
    return torch.cat([part.flatten(0, 2) for part in heads.tensor_split([-2, -1], 1)])


def _gates_first(arch: Architecture, outputs: Weight) -> Weight:
    return outputs[torch.arange(len(outputs), device="cpu").view(-1, 2).T.flatten()]


class _Parts(NamedTuple):
    """Of one matrix, by their outputs."""

    weights: list[Weight]
    biases: list[Tensor]

    def in_whole_panels(self) -> "_Parts":
        """The outputs that this adds are computed, and never stored."""
        n_outputs = sum(map(len, self.weights))
        if not (n_more := n_panels_of(n_outputs) * PANEL_WIDTH - n_outputs):
            return self
        more = torch.zeros(n_more, dtype=torch.int64, device="cpu")
        biases = [*self.biases, *(bias[more] for bias in self.biases[:1])]
        return _Parts([*self.weights, self.weights[0][more]], biases)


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
            input_tables=self._input_tables() if arch.layer_input_size else None,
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

    def _input_tables(self) -> InputTables:
        arch, name = self._arch, "model.embed_tokens_per_layer.weight"
        width, table = arch.n_layers * arch.layer_input_size, _read_weight(self._checkpoint, name)
        if tuple(table.shape[1:]) != (width,) or len(table) < arch.vocab_size:
            implied = [arch.vocab_size, width]
            raise InputError(
                f"{name} has shape {list(table.shape)}, but the config implies {implied}"
            )
        return InputTables(
            self._backend.matrix(stacked([table[: arch.vocab_size]]), None, Role.TABLE),
            self._matrix("inputs", ["model.per_layer_model_projection"], [width], arch.hidden_size),
            self._norm("model.per_layer_projection_norm", arch.layer_input_size),
        )

    def _layer(self, index: int) -> Layer:
        arch, layout, hidden = self._arch, self._layout, self._arch.hidden_size
        kind, sizes, mixed = arch.layers[index], arch.input_sizes(index), arch.mixed_size(index)

        def named(*names: str) -> list[str]:
            return [name.format(layer=index) for name in names]

        def vector(name: str, *shape: int) -> Tensor:
            return _read(self._checkpoint, named(name)[0], *shape).to(torch.float32, copy=True)

        if kind.recurrent:
            qkv = self._matrix(
                "recurrent", named(*layout.recurrent_in), sizes, hidden, sum(sizes[2:])
            )
            out = self._matrix(
                "recurrent", named(layout.recurrent_out), [hidden], mixed, kind=Role.SENSITIVE
            )
            vectors = kind.recurrent.load(
                lambda i, shape: vector(layout.recurrent_vectors[i], *shape)
            )
        else:
            names = named(*layout.qkv)[: len(sizes)]
            names = [*names[:2], names[1]] if kind.has_keys_as_values else names
            # Rounding K and V costs the most accuracy for their bytes.
            qkv = self._matrix("qkv", names, sizes, hidden, sum(sizes[1:]))
            out = self._matrix(
                "attention_out", named(layout.attention_out), [hidden], mixed, kind=Role.SENSITIVE
            )
            vectors = [vector(layout.sinks, kind.heads.n_heads)] if layout.sinks else []
        attention_norm, mlp_norm, *after_norms = (
            self._norm(name, hidden)
            for name in named(layout.attention_norm, layout.mlp_norm, *layout.after_norms)
        )
        # Next in cost come what writes the residual stream, and the layers at either end.
        is_at_an_end = min(index, arch.n_layers - 1 - index) < arch.n_layers // 5
        up_role = Role.SENSITIVE if is_at_an_end else Role.LAYER
        routing, router, input_mlp = arch.routing if kind.has_experts else None, None, None
        if routing:
            router = self._matrix("router", named(layout.router), [routing.n_experts], hidden)
        if size := arch.layer_input_size:
            input_mlp = Mlp(
                self._matrix("inputs", named(LAYER + "per_layer_input_gate"), [size], hidden),
                self._matrix("inputs", named(LAYER + "per_layer_projection"), [hidden], size),
            )
        return Layer(
            attention_norm=attention_norm,
            qkv=qkv,
            head_norms={} if kind.recurrent else self._head_norms(index),
            vectors=[own.to(self._backend.device) for own in vectors],
            attention_out=out,
            mlp_norm=mlp_norm,
            mlp=self._experts(index, routing)
            if routing
            else Mlp(
                self._matrix(
                    "mlp", named(*layout.up), arch.up_sizes(kind.mlp_size), hidden, kind=up_role
                ),
                self._matrix(
                    "mlp", named(layout.down), [hidden], kind.mlp_size, kind=Role.SENSITIVE
                ),
            ),
            router=router,
            after_norms=after_norms,
            input_mlp=input_mlp,
            scale=float(vector(layout.layer_scale, 1)) if layout.layer_scale else 1.0,
        )

    def _head_norms(self, index: int) -> dict[str, Norm]:
        kind = self._arch.layers[index]
        names = zip("qk" if kind.keeps_kv else "q", self._layout.qk_norms, strict=False)
        norms = {
            key: self._norm(name.format(layer=index), kind.heads.head_dim) for key, name in names
        }
        if self._arch.has_value_norm and kind.keeps_kv:
            norms["v"] = Norm(torch.ones_like(norms["k"].weight), None)
        return norms

    def _experts(self, index: int, routing: Routing) -> Mlp:
        def matrix(names: Sequence[str], sizes: list[int], n_inputs: int, role: Role) -> Matrix:
            whole = _Parts([], [])
            for expert in range(routing.n_experts):
                own = [name.format(layer=index, expert=expert) for name in names]
                weights, biases = self._parts("mlp", own, sizes, n_inputs).in_whole_panels()
                whole.weights.extend(weights)
                whole.biases.extend(biases)
            return self._laid_out(whole, role)

        layout, hidden, size = self._layout, self._arch.hidden_size, routing.mlp_size
        return Mlp(
            matrix(layout.expert_up, [size] * 2, hidden, Role.LAYER),
            matrix([layout.expert_down], [hidden], size, Role.SENSITIVE),
        )

    def _matrix(
        self,
        role: str,
        names: Sequence[str],
        sizes: list[int],
        n_inputs: int,
        n_sensitive: int = 0,
        kind: Role = Role.LAYER,
    ) -> Matrix:
        kind = Role.ROUTER if role == "router" else kind
        return self._laid_out(self._parts(role, names, sizes, n_inputs), kind, n_sensitive)

    def _laid_out(self, parts: _Parts, role: Role = Role.LAYER, n_sensitive: int = 0) -> Matrix:
        bias = torch.cat(parts.biases) if parts.biases else None
        return self._backend.matrix(stacked(parts.weights), bias, role, n_sensitive)

    def _parts(self, role: str, names: Sequence[str], sizes: list[int], n_inputs: int) -> _Parts:
        """Outputs of those sizes, from a tensor for each or from one for all."""
        layout, reorder = self._layout, None
        if role == "qkv" and layout.grouped_qkv:
            reorder = _ungroup_qkv
        elif role == "mlp" and sizes[1:] and layout.interleaved_gates:
            reorder = _gates_first

        def weight(name: str, size: int) -> Weight:
            if layout.transposed:
                return _read(self._checkpoint, f"{name}.weight", n_inputs, size).T
            return _read_weight(self._checkpoint, f"{name}.weight", size, n_inputs)

        def bias(name: str, size: int) -> Tensor:
            return _read(self._checkpoint, f"{name}.bias", size)

        def parts(read: Callable[[str, int], Weight]) -> list[Weight]:
            found = list(map(read, names, sizes if names[1:] else [sum(sizes)]))
            return [reorder(self._arch, found[0])] if reorder else found

        biases = list(map(dense, parts(bias))) if role in self._arch.biased else []
        return _Parts(parts(weight), biases)

    def _norm(self, name: str, width: int) -> Norm:
        def part(suffix: str, offset: float = 0) -> Tensor:
            stored = _read(self._checkpoint, f"{name}.{suffix}", width)
            return (stored.float() + offset).to(self._backend.device)

        bias = part("bias") if self._arch.layer_norm else None
        return Norm(part("weight", self._layout.norm_offset), bias)
