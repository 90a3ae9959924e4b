"""Everything in which one model differs from another, as data for the one decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from kvext.errors import InputError
from kvext.nn.layers.recurrent import Recurrent
from kvext.nn.rope import Rope
from kvext.ops.backend import AttentionRule
from kvext.ops.native import MAX_HEAD_DIM
from kvext.ops.quantized import Weight

LAYER = "model.layers.{layer}."
EXPERT = LAYER + "block_sparse_moe.experts.{expert}."
QK_NORMS = (LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm")


@dataclass(frozen=True)
class Layout:
    """Where and how a checkpoint keeps each part. Names are without `.weight` and `.bias`.

    Several names are stacked into one matrix: q, k, v; or gate, up.
    """

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned table
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention_norm: str = LAYER + "input_layernorm"
    qkv: tuple[str, ...] = tuple(f"{LAYER}self_attn.{x}_proj" for x in "qkv")
    qk_norms: tuple[str, ...] = ()
    attention_out: str = LAYER + "self_attn.o_proj"
    mlp_norm: str = LAYER + "post_attention_layernorm"
    router: str = LAYER + "block_sparse_moe.gate"
    up: tuple[str, ...] = (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj")
    down: str = LAYER + "mlp.down_proj"
    expert_up: tuple[str, ...] = (EXPERT + "w1", EXPERT + "w3")
    expert_down: str = EXPERT + "w2"
    after_norms: tuple[str, ...] = ()  # on attention's update, the MLP's, and a layer input's
    recurrent_in: tuple[str, ...] = ()
    recurrent_out: str = ""
    # These three have whole names.
    recurrent_vectors: tuple[str, ...] = ()
    sinks: str | None = None
    layer_scale: str | None = None
    norm_offset: float = 0.0  # added to each norm's stored weights
    optional_prefix: str = ""
    transposed: bool = False  # the layers' weights are [n_inputs, n_outputs]
    transposed_experts: bool = False  # the same of dense experts that are stored as one tensor
    grouped_qkv: bool = False  # each KV head's queries, then its key and value
    interleaved_gates: bool = False  # gate, up, gate, up, ...


def check_head_dim(head_dim: int) -> int:
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise InputError(
            f"the model's head size is {head_dim}, "
            f"but kvext needs a multiple of 8, up to {MAX_HEAD_DIM}"
        )
    return head_dim


class Heads(NamedTuple):
    n_heads: int
    n_kv_heads: int
    head_dim: int

    def qkv_sizes(self, is_gated: bool = False) -> list[int]:
        """With a gate, each query head is followed by as many gates."""
        counts = self.n_heads * (1 + is_gated), self.n_kv_heads, self.n_kv_heads
        return [n * self.head_dim for n in counts]


class Routing(NamedTuple):
    n_experts: int
    n_chosen: int
    mlp_size: int
    kind: str  # as the kernel names it
    jitter: float = 0.0


class LayerKind(NamedTuple):
    heads: Heads
    rope: Rope
    mlp_size: int
    has_experts: bool
    reads: int | None = None  # the earlier layer whose K/V it attends to, if it keeps none
    has_keys_as_values: bool = False
    recurrent: Recurrent | None = None  # in place of attention

    @property
    def keeps_kv(self) -> bool:
        return self.reads is None and self.recurrent is None


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    context_length: int
    attention: tuple[AttentionRule, ...]  # for each layer
    rope: Rope
    norm_eps: float
    tied_head: bool
    layout: Layout = Layout()
    biased: frozenset[str] = (
        frozenset()
    )  # of "qkv", "attention_out", "recurrent", "router", "mlp", "head"
    layer_norm: bool = False  # with a bias; otherwise RMSNorm
    activation: str = "gated_silu"
    activation_limit: float = 0.0
    routing: Routing | None = None
    has_attention_gate: bool = False
    has_value_norm: bool = False
    layer_input_size: int = 0  # of each token's vector for each layer
    layer_input_pad: int = 0  # the id whose vectors go with an appended embedding
    embedding_scale: float = 1.0
    scales_appended: bool = True  # whether that also applies to appended embeddings
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0: none
    unused_ids: tuple[int, ...] = ()  # their logits are the lowest float
    # By index: the layers that differ from what the fields above say.
    other_layers: Mapping[int, LayerKind] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for n_heads, n_kv_heads, head_dim in {kind.heads for kind in self.layers}:
            check_head_dim(head_dim)
            if n_heads % n_kv_heads:
                raise InputError(
                    f"the model's {n_heads} heads are no multiple of its {n_kv_heads} KV heads"
                )
        if not any(kind.keeps_kv for kind in self.layers):
            raise InputError("the model has no attention layer with K/V, but kvext needs one")

    @cached_property
    def layers(self) -> list[LayerKind]:
        heads = Heads(self.n_heads, self.n_kv_heads, self.head_dim)
        usual = LayerKind(heads, self.rope, self.mlp_size, self.routing is not None)
        return [self.other_layers.get(index, usual) for index in range(self.n_layers)]

    @cached_property
    def ropes(self) -> list[Rope]:
        """Each once. The first decides the regime."""
        return list(dict.fromkeys([self.rope, *(kind.rope for kind in self.layers)]))

    def input_sizes(self, layer: int) -> list[int]:
        """The parts of its first matrix's result."""
        if (kind := self.layers[layer]).recurrent:
            return kind.recurrent.input_sizes
        return kind.heads.qkv_sizes(self.has_attention_gate)[: 3 if kind.keeps_kv else 1]

    def mixed_size(self, layer: int) -> int:
        """Of what its attention, or its recurrent kernel, gives."""
        kind = self.layers[layer]
        return kind.recurrent.n_outputs if kind.recurrent else kind.heads.qkv_sizes()[0]

    def window(self, layer: int) -> int:
        """0 if it has none, or one that no row can outgrow."""
        window = self.attention[layer].window
        return window if window < self.context_length else 0

    def check_compactable(self) -> None:
        """The kernels count a window and sparse blocks in slots, which compaction renumbers."""
        if any(kind.recurrent for kind in self.layers):
            raise InputError("cannot compact: this model's recurrent state cannot forget a token")
        for layer, rule in enumerate(self.attention):
            if rule.sparsity or self.window(layer):
                kind = "is block-sparse" if rule.sparsity else f"has a window of {rule.window}"
                raise InputError(f"cannot compact: this model's attention {kind}")

    @property
    def n_layers(self) -> int:
        return len(self.attention)

    def up_sizes(self, mlp_size: int) -> list[int]:
        return [mlp_size] * (1 if self.activation == "gelu_tanh" else 2)


class Tensors(Protocol):
    def __contains__(self, name: object) -> bool: ...
    def __getitem__(self, name: str) -> Weight: ...


@dataclass(frozen=True)
class Checkpoint:
    family: str
    architecture: Architecture
    tensors: Tensors
