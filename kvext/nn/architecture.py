"""Everything in which one model differs from another, as data for the one decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvext.errors import InputError
from kvext.nn.rope import Rope
from kvext.ops.backend import AttentionRule
from kvext.ops.native import MAX_HEAD_DIM
from kvext.ops.quantized import Weight

LAYER = "model.layers.{layer}."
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
    up: tuple[str, ...] = (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj")  # may hold {expert}
    down: str = LAYER + "mlp.down_proj"
    optional_prefix: str = ""
    transposed: bool = False  # the layers' weights are [n_inputs, n_outputs]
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

    @property
    def qkv_sizes(self) -> list[int]:
        return [n * self.head_dim for n in (self.n_heads, self.n_kv_heads, self.n_kv_heads)]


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
    biased: frozenset[str] = frozenset()  # of "qkv", "attention_out", "mlp", "head"
    layer_norm: bool = False  # with a bias; otherwise RMSNorm
    activation: str = "gated_silu"
    activation_limit: float = 0.0
    n_experts: int = 0
    router_jitter: float = 0.0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    unused_ids: tuple[int, ...] = ()  # their logits are the lowest float
    other_heads: Mapping[int, Heads] = field(default_factory=dict)  # by layer, where they differ

    def __post_init__(self) -> None:
        for n_heads, n_kv_heads, head_dim in (self.heads(-1), *self.other_heads.values()):
            check_head_dim(head_dim)
            if n_heads % n_kv_heads:
                raise InputError(
                    f"the model's {n_heads} heads are no multiple of its {n_kv_heads} KV heads"
                )

    def heads(self, layer: int) -> Heads:
        return self.other_heads.get(layer) or Heads(self.n_heads, self.n_kv_heads, self.head_dim)

    def window(self, layer: int) -> int:
        """0 if it has none, or one that no row can outgrow."""
        window = self.attention[layer].window
        return window if window < self.context_length else 0

    def check_compactable(self) -> None:
        """The kernels count a window and sparse blocks in slots, which compaction renumbers."""
        for layer, rule in enumerate(self.attention):
            if rule.sparsity or self.window(layer):
                kind = "is block-sparse" if rule.sparsity else f"has a window of {rule.window}"
                raise InputError(f"cannot compact: this model's attention {kind}")

    @property
    def n_layers(self) -> int:
        return len(self.attention)

    @property
    def up_sizes(self) -> list[int]:
        return [self.mlp_size] * (1 if self.activation == "gelu_tanh" else 2)


class Tensors(Protocol):
    def __contains__(self, name: object) -> bool: ...
    def __getitem__(self, name: str) -> Weight: ...


@dataclass(frozen=True)
class Checkpoint:
    family: str
    architecture: Architecture
    tensors: Tensors
