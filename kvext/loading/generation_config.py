"""Sorts the keys of generation_config.json into those that kvext applies and those it refuses.

Any other key says how long a result may be, what is reported, or how it is computed.
"""

from typing import Any

from kvext.errors import shown
from kvext.loading.source import Source
from kvext.settings import Settings

_FILE = "generation_config.json"
# Each of these is the default of the search option of the same name.
_SEARCH_DEFAULTS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "min_length",
    "num_beams",
    "num_return_sequences",
    "length_penalty",
    "early_stopping",
)
# These hold in every search. `kvext.sampling.token_rules` reads them.
_TOKEN_RULES = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "min_new_tokens",
)
# kvext does not implement these. Each has the value, apart from null, with which it does nothing.
_REFUSED: dict[str, Any] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": [],
    "constraints": [],
    "stop_strings": [],
    "token_healing": False,
    "guidance_scale": 1,
    "watermarking_config": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "num_beam_groups": 1,
    "mirostat": 0,  # this and the next are llama.cpp's
    "xtc_probability": 0,
}
GENERATION_KEYS = (*_TOKEN_RULES, *_REFUSED)  # what a description's `generation` section may hold


def read_generation_config(source: Source, config: Settings, text_config: Settings) -> Settings:
    """Read the file. An older model has none, and keeps the same keys in its config.json."""
    if source.has(_FILE):
        return source.settings(_FILE)
    values = text_config.values | config.values
    return Settings(_only(values, (*_SEARCH_DEFAULTS, *GENERATION_KEYS)), config.origin)


def sections_of(generation: Settings) -> dict[str, dict[str, Any]]:
    """Return the `search` and `generation` sections of a model's description."""
    search = _only(generation.values, _SEARCH_DEFAULTS)
    if "min_new_tokens" in generation:  # In transformers, it takes the place of min_length.
        search.pop("min_length", None)
    return {"search": search, "generation": _only(generation.values, GENERATION_KEYS)}


def check_implemented(generation: Settings) -> None:
    """Refuse a key that would change the tokens in a way that kvext does not implement."""
    for key, neutral in _REFUSED.items():
        value = generation.values.get(key, neutral)
        if value != neutral:
            raise generation.error(
                f"{key} is {shown(value)}, which kvext does not implement: remove it from the "
                f"""file, or overlay a kvext.Config with {{"generation": {{"{key}": null}}}}"""
            )


def _only(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
