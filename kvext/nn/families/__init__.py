"""How each family's config.json becomes an architecture. Each reads only its own keys.

A default here is the one that the family's own code takes when the key is absent.
"""

from collections.abc import Callable
from typing import Any

from kvext.nn.architecture import Architecture
from kvext.nn.families import gemma, gpt2, gpt_oss, granite, lfm2, llama, phi, qwen
from kvext.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral3": llama.ministral3,
    "mixtral": llama.mixtral,
    "smollm3": llama.smollm3,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4_unified,
    "gpt_oss": gpt_oss.gpt_oss,
    "lfm2": lfm2.lfm2,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "phi3": phi.phi3,
    "phi3_v": phi.phi3,
    "phimoe": phi.phimoe,
    "phi3small": phi.phi3small,
    "gpt2": gpt2.gpt2,
}
# The keys that a multimodal config's text_config may leave out, by its model_type.
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": gemma.GEMMA3_DEFAULTS | {"model_type": "gemma3_text"},
    "gemma4": gemma.GEMMA4_DEFAULTS | {"model_type": "gemma4_text"},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}


def language_model(config: Settings) -> Settings:
    """Return the config itself, or the part of a multimodal one that is for text."""
    if "text_config" not in config:
        return config
    kind = config.text("model_type", "")
    if kind in FAMILIES:
        return config
    text = config.section("text_config").with_defaults(**_TEXT_DEFAULTS.get(kind, {}))
    if config.flag("tie_word_embeddings", False):
        return Settings(
            dict.fromkeys(text.nulls) | text.values | {"tie_word_embeddings": True}, text.origin
        )
    return text
