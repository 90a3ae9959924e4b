"""A model's settings before it is loaded, as onnxruntime-genai scripts change them."""

import difflib
import os
import re
from typing import Any

from kvext.arguments import DEFAULT_BATCH_SIZE
from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.genai import checked_provider
from kvext.loading.description import Description, describe
from kvext.loading.generation_config import GENERATION_KEYS
from kvext.loading.source import Source
from kvext.options import MOST_ROWS, Options
from kvext.settings import Settings, parse_object

_SECTIONS = ["model", "search", "generation", "engine"]
_MODEL_KEYS = ["bos_token_id", "eos_token_id", "pad_token_id", "context_length", "decoder"]
_SESSION_KEYS = ["intra_op_num_threads", "inter_op_num_threads", "provider_options"]


class Config:
    """Holds the settings of any source that a Model takes. A model takes them as they stand."""

    def __init__(self, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        self.description = describe(Source(source, revision))

    def overlay(self, json: str) -> None:
        """Merge JSON text in the shape of genai_config.json into the settings."""
        checked_type("the overlay", json, str, "JSON text")
        changes = Settings(parse_object(json, "the overlay"), "the overlay")
        _check_keys(changes, [*_SECTIONS, *self.description.genai.values])
        _check_keys(changes.section("model"), [*_MODEL_KEYS, *self.description.model.values])
        decoder = self.description.model.section("decoder")
        decoder_changes = changes.section("model").section("decoder")
        _check_keys(decoder_changes, ["session_options", *decoder.values])
        # onnxruntime-genai takes any other session option, so only a near miss is a mistake.
        _check_keys(decoder_changes.section("session_options"), _SESSION_KEYS, only_near=True)
        Options(max_length=1).with_search_options(changes.section("search").values)
        _check_keys(changes.section("generation"), list(GENERATION_KEYS))
        engine = changes.section("engine")
        _check_keys(engine, ["dynamic_batching"])
        _check_keys(engine.section("dynamic_batching"), ["max_batch_size"])
        engine_batch_size(changes)
        self.description = self.description.overlaid(changes.values)

    def clear_providers(self) -> None:
        """Remove all providers, so that the model runs on the CPU."""
        self._set_providers({})

    def append_provider(self, provider: str) -> None:
        """Add "cpu" or "cuda" to the list. The first in the list is the model's device."""
        providers = _providers(self.description) or {}
        providers.setdefault(checked_provider(provider), {})
        self._set_providers(providers)

    def set_provider_option(self, provider: str, key: str, value: str) -> None:
        """Set an option, and append the provider if it is new. Only "device_id" has an effect."""
        checked_type("key", key, str, "a string")
        checked_type("value", value, str, "a string")
        name = checked_provider(provider)
        if key == "device_id" and not re.fullmatch("[0-9]{1,4}", value):
            raise InputError(
                f"device_id is {shown(value)}, but must be a GPU's number, such as '0'"
            )
        providers = _providers(self.description) or {}
        self._set_providers(providers | {name: providers.get(name, {}) | {key: value}})

    def _set_providers(self, providers: dict[str, dict[str, Any]]) -> None:
        session = {"provider_options": [{name: options} for name, options in providers.items()]}
        changes = {"model": {"decoder": {"session_options": session}}}
        self.description = self.description.overlaid(changes)


def config_for(source: str | os.PathLike[str] | Config, revision: str | None) -> Config:
    if not isinstance(source, Config):
        return Config(source, revision=revision)
    if revision is not None:
        raise InputError(f"revision is {shown(revision)}, but belongs in the Config")
    return source


def device_of(description: Description) -> str:
    """Return the device that the settings' first provider stands for."""
    providers = _providers(description)
    if providers is None:
        return "auto"
    names = [checked_provider(name) for name in providers]
    if not names or names[0] == "cpu":
        return "cpu"
    index = next(iter(providers.values())).get("device_id")
    return "cuda" if index is None else f"cuda:{index}"


def engine_batch_size(genai: Settings) -> int:
    """Return how many turns an engine runs at once, by settings like genai_config.json's."""
    batching = genai.section("engine").section("dynamic_batching")
    return batching.size("max_batch_size", DEFAULT_BATCH_SIZE, high=MOST_ROWS)


def _providers(description: Description) -> dict[str, dict[str, Any]] | None:
    """Return each provider's options, in order, or None if the settings have no such list."""
    if "provider_options" not in description.session:
        return None
    entries = description.session.items("provider_options").sections()
    return {name.lower(): entry.section(name).values for entry in entries for name in entry.values}


def _check_keys(settings: Settings, known: list[str], only_near: bool = False) -> None:
    """Refuse an unknown key or, with `only_near`, one that looks like a misspelt known key."""
    for key in settings.values:
        if key in known:
            continue
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.8 if only_near else 0.6)
        if close:
            raise settings.error(f"{key} is unknown: did you mean {close[0]}?")
        if not only_near:
            raise settings.error(f"{key} is unknown: kvext takes {', '.join(dict.fromkeys(known))}")
