"""How each family's config.json becomes an architecture. Each reads only its own keys.

A default here is the one that the family's own code takes when the key is absent.
"""

from collections.abc import Callable

from kvext.nn.architecture import Architecture
from kvext.nn.families import gemma, gpt2, gpt_oss, granite, lfm2, llama, multimodal, phi, qwen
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


def language_model(config: Settings) -> Settings:
    """Return the config itself, or the part of a multimodal one that is for text."""
    if "text_config" not in config or config.text("model_type", "") in FAMILIES:
        return config
    return multimodal.text_config(config)


def architecture_of(config: Settings) -> Architecture:
    """Return the architecture that a language model's config describes."""
    family = config.choice("model_type", None, FAMILIES)
    if not config.flag("is_causal", True):
        raise config.error("is_causal is false, but kvext implements only causal attention")
    varies_layers = any(layer.values for layer in config.section("per_layer_config").sections())
    if varies_layers and family not in (gemma.gemma4, gemma.gemma4_unified):
        raise config.error("per_layer_config is set, which kvext implements only for Gemma 4")
    return family(config)
