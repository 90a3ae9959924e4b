"""What a checkpoint calls each of its tensors."""

from dataclasses import dataclass

LAYER = "model.layers.{layer}."
_EXPERT = LAYER + "block_sparse_moe.experts.{expert}."
_SHARED = LAYER + "mlp.shared_expert."


@dataclass(frozen=True)
class TensorNames:
    """The names of a checkpoint's tensors, and the conventions by which it stores them.

    The defaults are the usual ones on the Hugging Face hub. A name lacks `.weight` and `.bias`,
    and may have the fields `{layer}` and `{expert}`. Where there are several names, the tensors
    are stacked into one matrix. A layer asks only for the names of what it has.
    """

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # the table of learned positions, if the model has one
    final_norm: str = "model.norm"
    head: str = "lm_head"
    mixer_norm: str = LAYER + "input_layernorm"
    qkv: tuple[str, ...] = tuple(f"{LAYER}self_attn.{x}_proj" for x in "qkv")
    q_norm: str = LAYER + "self_attn.q_norm"
    k_norm: str = LAYER + "self_attn.k_norm"
    attention_out: str = LAYER + "self_attn.o_proj"
    recurrent_in: tuple[str, ...] = ()
    recurrent_out: str = ""
    convolution: str = ""
    post_mixer_norm: str = LAYER + "post_attention_layernorm"
    mlp_norm: str = LAYER + "post_attention_layernorm"
    up: tuple[str, ...] = (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj")
    down: str = LAYER + "mlp.down_proj"
    router: str = LAYER + "block_sparse_moe.gate"
    expert_up: tuple[str, ...] = (_EXPERT + "w1", _EXPERT + "w3")
    expert_down: str = _EXPERT + "w2"
    shared_up: tuple[str, ...] = (_SHARED + "gate_proj", _SHARED + "up_proj")
    shared_down: str = _SHARED + "down_proj"
    shared_gate: str = LAYER + "mlp.shared_expert_gate"
    post_mlp_norm: str = LAYER + "post_feedforward_layernorm"

    # These are for Gemma 4's per-layer embeddings.
    input_table: str = "model.embed_tokens_per_layer"
    input_projection: str = "model.per_layer_model_projection"
    input_norm: str = "model.per_layer_projection_norm"
    input_gate: str = LAYER + "per_layer_input_gate"
    input_out: str = LAYER + "per_layer_projection"
    post_input_norm: str = LAYER + "post_per_layer_input_norm"

    # These are whole names, which take no `.weight`.
    sinks: str = LAYER + "self_attn.sinks"
    layer_scale: str = LAYER + "layer_scalar"
    a_log: str = LAYER + "linear_attn.A_log"
    dt_bias: str = LAYER + "linear_attn.dt_bias"
    delta_norm: str = LAYER + "linear_attn.norm.weight"

    optional_prefix: str = ""  # some checkpoints put this before each name
    norm_offset: float = 0.0  # the loader adds it to each norm's stored weights
    transposed: bool = False  # the layers' matrices are stored as [n_inputs, n_outputs]
    transposed_experts: bool = False  # so are unquantised experts that are stored as one tensor
    grouped_qkv: bool = False  # each KV head's queries are followed by its key and its value
    interleaved_gates: bool = False  # the outputs alternate: gate, up, gate, up, ...


USUAL_NAMES = TensorNames()
# As Phi-3 has them: q, k and v are one tensor, and so are gate and up.
FUSED_NAMES = TensorNames(qkv=(LAYER + "self_attn.qkv_proj",), up=(LAYER + "mlp.gate_up_proj",))
