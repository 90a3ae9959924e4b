"""Recovers the keys of generation_config.json that llama.cpp's converter keeps in a file."""

from typing import Any

from kvext.settings import Settings

_SAMPLING = "general.sampling."
# By each key's name in generation_config.json, its name in a file after that prefix.
_FRACTIONS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "xtc_probability": "xtc_probability",
}


def generation_config_of(metadata: Settings) -> Settings:
    """Return the file's sampling defaults and suppressed ids, under generation_config's keys."""
    values: dict[str, Any] = {"suppress_tokens": metadata.ids("tokenizer.ggml.suppress_tokens")}
    for key, name in _FRACTIONS.items():
        if _SAMPLING + name in metadata:
            # A file holds float32, so without rounding 0.7 would come back as 0.699999988.
            values[key] = float(f"{metadata.number(_SAMPLING + name, low=0):.6g}")
    for key in "top_k", "mirostat":
        if _SAMPLING + key in metadata:
            values[key] = max(metadata.size(_SAMPLING + key, low=-1), 0)  # -1 and 0 both mean off
    return Settings(values, metadata.origin)
