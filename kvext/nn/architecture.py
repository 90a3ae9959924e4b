"""Everything in which one model differs from another, as data for the one decoder."""

from dataclasses import dataclass

from kvext.errors import InputError
from kvext.nn.rope import Rope
from kvext.ops.backend import AttentionRule

_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class TensorNames:
    """Where a checkpoint keeps each part, without `.weight`. `{layer}` stands for the index.

    Several names are stacked into one matrix: q, k, v; or gate, up.
    """

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention_norm: str = "model.layers.{layer}.input_layernorm"
    qkv: tuple[str, ...] = tuple(f"model.layers.{{layer}}.self_attn.{x}_proj" for x in "qkv")
    attention_out: str = "model.layers.{layer}.self_attn.o_proj"
    mlp_norm: str = "model.layers.{layer}.post_attention_layernorm"
    up: tuple[str, ...] = ("model.layers.{layer}.mlp.gate_proj", "model.layers.{layer}.mlp.up_proj")
    down: str = "model.layers.{layer}.mlp.down_proj"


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
    names: TensorNames = TensorNames()
    biased: frozenset[str] = frozenset()  # of "qkv", "attention_out", "mlp"
    activation: str = "gated_silu"

    def __post_init__(self) -> None:
        if self.head_dim % 8 or not 0 < self.head_dim <= _MAX_HEAD_DIM:
            raise InputError(
                f"the model's head size is {self.head_dim}, "
                f"but kvext needs a multiple of 8, up to {_MAX_HEAD_DIM}"
            )
        if self.n_heads % self.n_kv_heads:
            raise InputError(
                f"the model's {self.n_heads} heads are no multiple of "
                f"its {self.n_kv_heads} KV heads"
            )

    @property
    def n_layers(self) -> int:
        return len(self.attention)

    @property
    def qkv_sizes(self) -> list[int]:
        return [n * self.head_dim for n in (self.n_heads, self.n_kv_heads, self.n_kv_heads)]

    @property
    def up_sizes(self) -> list[int]:
        return [self.mlp_size] * 2
