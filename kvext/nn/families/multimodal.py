"""Finds the language model's config within a multimodal one."""

from typing import Any, NamedTuple

from kvext.nn.families import gemma
from kvext.settings import Settings


class _Wrapper(NamedTuple):
    """What a kind of multimodal model assumes where its config is silent."""

    text_type: str  # the model_type of its text_config
    ties_head: bool = False


_WRAPPERS = {
    "gemma3": _Wrapper("gemma3_text", ties_head=True),
    "gemma4": _Wrapper("gemma4_text", ties_head=True),
    "gemma4_unified": _Wrapper("gemma4_unified_text", ties_head=True),
    "idefics2": _Wrapper("mistral"),
    "idefics3": _Wrapper("llama"),
    "internvl": _Wrapper("qwen2", ties_head=True),
    "lfm2_vl": _Wrapper("lfm2", ties_head=True),
    "llava": _Wrapper("llama"),
    "llava_next": _Wrapper("llama"),
    "llava_onevision": _Wrapper("qwen2"),
    "mistral3": _Wrapper("mistral", ties_head=True),
    "qwen3_5": _Wrapper("qwen3_5_text"),
    "qwen3_5_moe": _Wrapper("qwen3_5_moe_text"),
    "smolvlm": _Wrapper("llama"),
}

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "max_position_embeddings": 131072}
_QWEN = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
}
_QWEN3_5 = _QWEN | {"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16}
_GEMMA_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}

# transformers leaves out of a text_config whatever has its default value. These are the default
# sizes and token ids, by model_type. A family's own function has the defaults of its other keys.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL
    | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "max_position_embeddings": 262144,
        "pad_token_id": 11,
    },
    "mixtral": _MISTRAL,
    "smollm3": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "max_position_embeddings": 32768,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
        "pad_token_id": 128004,
    },
    "granite": _LLAMA,
    "granitemoehybrid": _LLAMA,
    "gemma2": gemma.GEMMA2_DEFAULTS | _GEMMA_IDS,
    "gemma3_text": gemma.GEMMA3_DEFAULTS | _GEMMA_IDS,
    "gemma4_text": gemma.GEMMA4_DEFAULTS | _GEMMA_IDS,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED_DEFAULTS | _GEMMA_IDS,
    "gpt_oss": {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "max_position_embeddings": 131072,
    },
    "lfm2": _LLAMA
    | {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "max_position_embeddings": 128000,
        "pad_token_id": 0,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | {"hidden_size": 2048, "num_hidden_layers": 40},
    "phi3": _LLAMA
    | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "eos_token_id": 32000,
        "pad_token_id": 32000,
    },
    "phimoe": _MISTRAL | {"vocab_size": 32064, "intermediate_size": 6400},
    "gpt2": {"vocab_size": 50257, "bos_token_id": 50256, "eos_token_id": 50256},
}


def text_config(config: Settings) -> Settings:
    """Return the config's `text_config`, with the defaults that it leaves out."""
    kind = config.text("model_type", "")
    if kind == "paligemma":
        raise config.error(
            "model_type is 'paligemma', whose prompts attend both ways, "
            "but kvext implements only causal attention"
        )
    text = config.section("text_config")
    wrapper = _WRAPPERS.get(kind)
    if wrapper:
        text = text.with_defaults(model_type=wrapper.text_type)
    text = text.with_defaults(**_DEFAULTS.get(text.text("model_type", ""), {}))
    if config.flag("tie_word_embeddings", bool(wrapper and wrapper.ties_head)):
        return text.with_values(tie_word_embeddings=True)
    return text
