"""Small random checkpoints and real ones, each with its oracle: a cache-free transformers pass."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import kvext
from tests import peer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_350M = "ibm-granite/granite-4.0-350m"
hub_folder = functools.cache(peer.hub_folder)
TOLERANCE = 2e-3  # on logits, with dtype="float32"
VOCAB, BOS, EOS, PAD = 131, 1, 2, 0
NO_EOS = {"min_length": 8192}
PAGE_BYTES = 2 * 2 * 16 * 16 * 4  # of "llama" and "phi3_narrow": layers, K and V, slots, head size

_FOLDER = Path(tempfile.mkdtemp(prefix="kvext-tests-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)

_SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}

# These add 1 to their weights.
_OFFSET_NORMS = ("Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")

THRESHOLD = 40  # of the models that switch rope factors


def longrope(n_pairs, name="longrope", **more):
    ramp = np.linspace(0, 1, n_pairs)
    factors = {
        "short_factor": (1 + ramp / 2).tolist(),
        "long_factor": (1.3 + 20 * ramp**2).tolist(),
    }
    return {"rope_type": name, "type": name, "rope_theta": 1e4, **factors, **more}


def _phi3(head_dim, n_heads, n_kv_heads, threshold=THRESHOLD, **more):
    return "phi3", {
        "hidden_size": head_dim * n_heads,
        "num_attention_heads": n_heads,
        "num_key_value_heads": n_kv_heads,
        "original_max_position_embeddings": threshold,
        **more,
    }


def scaled(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


_YARN = {"original_max_position_embeddings": 2048}
_LOCAL, _GLOBAL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GEMMA = {"head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 8.0}
_GEMMA4 = _GEMMA | {"vocab_size_per_layer_input": VOCAB, "num_attention_heads": 4}
_GRANITE = {
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.5,
    "rms_norm_eps": 0.01,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _GLOBAL, _LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 24,
}
_EXPERTS = {"hidden_size": 64, "num_attention_heads": 4, "num_experts_per_tok": 3}

# By name: the model type, and its config beyond the small default.
RECIPES = {
    "llama": ("llama", {}),
    "llama_tied": ("llama", {"hidden_size": 192, "tie_word_embeddings": True}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    # The exporter's k_quant needs an even number of blocks, and GGUF's K types need 256 inputs.
    "llama_wide": ("llama", _WIDE | {"tie_word_embeddings": True}),
    "qwen3_wide": ("qwen3", _WIDE | {"head_dim": 64}),
    "llama_odd": ("llama", {"hidden_size": 51, "intermediate_size": 37, "head_dim": 8}),
    "llama3": (
        "llama",
        {
            "head_dim": 128,
            "num_attention_heads": 4,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": ("mistral", {"head_dim": 128, "num_attention_heads": 4, "sliding_window": 21}),
    "mistral_unwindowed": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"hidden_size": 448, "num_attention_heads": 7, "sliding_window": 5}),
    "qwen2_windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "gpt2": ("gpt2", {"hidden_size": 128, "num_attention_heads": 2}),
    "gpt2_fading": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
    "phi3_4k": _phi3(96, 2, 2, 8192, sliding_window=23),
    "phi3_128k": _phi3(96, 2, 2, rope_parameters=longrope(48), sliding_window=262144),
    "phi3_narrow": _phi3(16, 3, 1, rope_parameters=longrope(8)),
    "phi3_windowed": _phi3(16, 3, 1, rope_parameters=longrope(8), sliding_window=7),
    "phi3_real_threshold": _phi3(
        96, 1, 1, 4096, rope_parameters=longrope(48), max_position_embeddings=131072
    ),
    "phi4_mini": _phi3(
        128,
        3,
        1,
        rope_parameters=longrope(48, partial_rotary_factor=0.75),
        tie_word_embeddings=True,
    ),
    "phimoe": (
        "phimoe",
        {
            "hidden_size": 512,
            "num_attention_heads": 4,
            "num_local_experts": 6,
            "router_jitter_noise": 0.1,  # so that experts often nearly tie
            "attention_bias": True,
            "lm_head_bias": True,
            "rope_parameters": longrope(
                64, original_max_position_embeddings=THRESHOLD, short_mscale=1.1, long_mscale=1.25
            ),
        },
    ),
    "llama_linear": ("llama", scaled("linear")),
    "qwen3_yarn": ("qwen3", {"head_dim": 32, **scaled("yarn", **_YARN)}),
    "mistral_yarn": (
        "mistral",
        scaled("yarn", **_YARN, beta_fast=8, mscale=2.0, mscale_all_dim=0.5),
    ),
    # Its queries' scale grows every 16 positions.
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            **scaled(
                "yarn",
                factor=512.0,
                original_max_position_embeddings=16,
                mscale=1.0,
                mscale_all_dim=1.0,
                llama_4_scaling_beta=0.3,
            ),
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "num_key_value_heads": 3}),
    "smollm3_windowed": (
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9},
    ),
    "granite": ("granite", _GRANITE),
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
            "position_embedding_type": "rope",
            "mamba_n_heads": 1,
        },
    ),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 3,
            "layer_types": [_LOCAL, _LOCAL, _GLOBAL],
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
                _GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": [_LOCAL, _GLOBAL] * 2,
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
        },
    ),
    "gemma4_wide": (
        "gemma4_text",
        _GEMMA4
        | {
            "layer_types": [_LOCAL, _GLOBAL],
            "global_head_dim": 512,
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        _GEMMA | {"layer_types": [_LOCAL, _GLOBAL], "global_head_dim": 32},
    ),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 5, "intermediate_size": 96}),
    "qwen3_moe": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 40, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "qwen3_moe_mixed": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 20, "mlp_only_layers": [0]},
    ),
    "gpt_oss": (
        "gpt_oss",
        _EXPERTS
        | {"num_local_experts": 5, "intermediate_size": 96, "head_dim": 16, "sliding_window": 9},
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "block_multiple_of": 32,
            "rope_theta": 30.0,
        },
    ),
    "lfm2_biased": (
        "lfm2",
        {
            "full_attn_idxs": [1],
            "conv_bias": True,
            "conv_L_cache": 4,
            "head_dim": 16,
            "hidden_size": 51,
        },
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5
        | _EXPERTS
        | {"num_experts": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    ),
    # With only the settings that GGUF has room for.
    "phimoe_plain": (
        "phimoe",
        {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_local_experts": 4,
            "attention_bias": True,
            "lm_head_bias": True,
            "rope_parameters": longrope(
                8, original_max_position_embeddings=THRESHOLD, short_mscale=1.2, long_mscale=1.2
            ),
        },
    ),
}


@dataclass
class Checkpoint:
    folder: Path
    reference: torch.nn.Module
    long_reference: torch.nn.Module | None = None  # if it takes another past the threshold

    def load(self, device="cpu", dtype="float32", **more):
        return kvext.Model(self.folder, device=device, dtype=dtype, **more)

    @torch.no_grad()
    def all_logits(self, tokens):
        ids = torch.tensor(np.asarray(tokens, np.int64))[None]
        is_long = self.long_reference and len(tokens) > THRESHOLD
        reference = self.long_reference if is_long else self.reference
        return reference(ids, use_cache=False).logits[0].numpy()

    def logits(self, tokens):
        return self.all_logits(tokens)[-1]

    def assert_exact(self, generator, rows=None):
        """`rows` is each row's tokens without padding. By default there is one, and none."""
        rows = [generator.get_sequence(0)] if rows is None else rows
        assert_close(generator.get_logits()[:, 0], [self.logits(tokens) for tokens in rows])

    def edited(self, folder, drop=(), **changes):
        """A copy in `folder`, with those changes to config.json."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept))
        return replace(self, folder=folder)


def assert_close(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False)


def mean_kl(expected, actual):
    p, q = (torch.as_tensor(np.asarray(x)).double().log_softmax(-1) for x in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def randomise(module, dtype=torch.float32):
    """Large enough that attention is sharp, so that a wrong position moves the logits."""
    random, is_gemma4 = torch.Generator().manual_seed(0), "Gemma4" in type(module).__name__
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim > 1:
            is_transposed = ".c_" in name  # GPT-2
            value = noise * 1.5 / parameter.shape[0 if is_transposed else -1] ** 0.5
        elif name.endswith("A_log"):  # so that the state lasts for tens of tokens
            value = noise - 3
        elif name.endswith("sinks"):
            value = noise + 2
        else:
            is_offset = (
                type(module.get_submodule(name.rpartition(".")[0])).__name__ in _OFFSET_NORMS
            )
            value = noise * 0.2 + (name.endswith("weight") and not is_offset)
            # Gemma 4 leaves its scores unscaled, and these gains do that job.
            value /= len(value) ** 0.5 if is_gemma4 and "q_norm" in name else 1
        parameter.copy_(value.to(dtype))
    for name, buffer in module.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_((torch.rand(1, generator=random) + 0.3).to(dtype))


def _with_weights_of(reference, config, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    model.load_state_dict(reference.state_dict())
    return model.eval()


def new_folder():
    return Path(tempfile.mkdtemp(dir=_FOLDER))


@functools.cache
def tiny(name, dtype=torch.float32, shard_size="1GB"):
    return variant(name, {}, dtype, shard_size)


def variant(name, changes, dtype=torch.float32, shard_size="1GB"):
    """Build a recipe's checkpoint, with those changes to its config."""
    model_type, own = RECIPES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SMALL | own | changes))
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(reference, dtype)
    checkpoint = Checkpoint(new_folder(), reference)
    stored = _with_weights_of(reference, config, dtype)
    stored.save_pretrained(checkpoint.folder, max_shard_size=shard_size)
    if model_type == "phimoe":
        # transformers never applies this family's long factors, so they stand in for the short.
        config = copy.deepcopy(config)
        config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
        checkpoint.long_reference = _with_weights_of(reference, config)
    return checkpoint


@functools.cache
def talker():
    """A small model with a rope switch, a token for each ASCII character, and a chat template."""
    checkpoint = tiny("phi3_narrow").edited(new_folder())
    spellings = ["<pad>", "<s>", "</s>", *map(chr, range(128))]
    vocabulary = {text: index for index, text in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(spellings[:3])
    tokenizer.save(str(checkpoint.folder / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
    (checkpoint.folder / "chat_template.jinja").write_text(template)
    return checkpoint


@functools.cache
def real(repository):
    folder = hub_folder(repository)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return Checkpoint(folder, reference.eval())


def new_generator(model, tokens=None, speculation=None, **options):
    params = kvext.GeneratorParams(model)
    params.set_speculative_options(**speculation or {})
    params.set_search_options(**options)
    generator = kvext.Generator(model, params)
    if tokens is not None:
        generator.append_tokens(tokens)
    return generator


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, count).tolist()


def generate(generator, count):
    for _ in range(count):
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def finish(generator):
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()
