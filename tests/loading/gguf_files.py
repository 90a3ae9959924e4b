"""Writes the small checkpoints as GGUF, with the gguf package. The oracle is transformers, with the
weights that the package decodes from the same blocks."""

import copy
import math
from dataclasses import replace

import gguf
import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from benchmarks.to_gguf import finish
from tests.checkpoints import BOS, EOS, VOCAB, tiny

# The package cannot make these, so their blocks are random. By type: where its float16 factors lie,
# and what they are in units of the weights' deviation.
_RANDOM = {
    "Q4_K": (0, [1 / 250, 7.5 / 250]),
    "Q5_K": (0, [1 / 500, 15.5 / 500]),
    "Q6_K": (208, [1 / 1400]),
    "Q3_K": (108, [1 / 45]),
}
_TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}"


def characters(writer):
    """A byte-level vocabulary for the small checkpoints."""
    letters = [chr(code) for code in range(33, 33 + VOCAB - 4)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges(["a b"])
    _tokens(writer, ["ab", *letters])


def pieces(writer):
    """A SentencePiece one."""
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([0.0] * VOCAB)
    _tokens(writer, ["▁", "▁a", *(chr(code) for code in range(33, 33 + VOCAB - 5))])


def _tokens(writer, ordinary):
    writer.add_token_list(["<unk>", "<s>", "</s>", *ordinary])
    writer.add_token_types([2, 3, 3] + [1] * len(ordinary))
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(_TEMPLATE)


def blocks_of(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, gguf.GGMLQuantizationType[kind])
    (at, factors), n_bytes = (
        _RANDOM[kind],
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1],
    )
    random = np.random.default_rng(abs(int(weight.sum() * 1e3)))
    blocks = random.integers(256, size=(weight.size // 256, n_bytes), dtype=np.uint8)
    blocks[:, at : at + 2 * len(factors)] = np.float16(weight.std() * np.array(factors)).view(
        np.uint8
    )
    return blocks.reshape(*weight.shape[:-1], -1)


def write_gguf(path, name, kinds="F32", more=None, **options):
    """`kinds` is a type, or a dict of them by the end of a tensor's name. `more` changes the
    writer. Returns the checkpoint that the file holds."""
    source = tiny(name)
    reference = copy.deepcopy(source.reference)
    config, kinds = reference.config, {"": kinds} if isinstance(kinds, str) else kinds
    family = "llama" if config.model_type == "mistral" else config.model_type
    writer = gguf.GGUFWriter(path, family, **options)
    _write_settings(writer, config)
    for stored, weight, order in _tensors(reference, family):
        is_matrix = weight.ndim > 1 and "gate_inp" not in stored
        endings = [end for end in kinds if stored.removesuffix(".weight").endswith(end)]
        kind = kinds[max(endings, key=len)] if is_matrix else "F32"
        number = gguf.GGMLQuantizationType[kind]
        blocks = blocks_of(weight[order].contiguous().numpy(), kind)
        writer.add_tensor(stored, blocks, raw_dtype=number)
        weight[order] = torch.from_numpy(gguf.dequantize(blocks, number))
    if more:
        more(writer)
    finish(writer)
    long = copy.deepcopy(source.long_reference)
    if long:
        long.load_state_dict(reference.state_dict())
    return replace(source, folder=path, reference=reference, long_reference=long)


def _tensors(model, family):
    """Each one's name in the file, a view of the model's own, and the order of its rows there."""
    config = model.config
    arch = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == family)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, order = parameter.data, slice(None)
        if ".experts." in name:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for part, view in zip(parts, weight.chunk(len(parts), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", view, order
            continue
        if family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            order = torch.arange(len(weight)).view(-1, 2, config.head_dim // 2).mT.flatten()
        name = name.replace("mlp.router", "block_sparse_moe.gate")
        is_transposed = ".c_" in name and weight.ndim == 2
        yield (
            names.get_name(name, (".weight", ".bias")),
            weight.T if is_transposed else weight,
            order,
        )


def _write_settings(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope = config.rope_parameters
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if config.model_type in ("mistral", "phi3"):
        writer.add_sliding_window(config.sliding_window or 0)
    if config.model_type == "phimoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(2)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        factors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(threshold := rope["original_max_position_embeddings"])
        derived = math.sqrt(1 + math.log(config.max_position_embeddings / threshold, threshold))
        writer.add_rope_scaling_attn_factors(rope.get("long_mscale", derived))
        for regime in "short", "long":
            writer.add_tensor(f"rope_factors_{regime}.weight", np.float32(rope[f"{regime}_factor"]))
