"""A model's settings before it is loaded, as onnxruntime-genai scripts change them."""

import difflib
import os
from typing import Any

from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.loading.description import describe
from kvext.loading.source import Source
from kvext.search.options import SearchOptions
from kvext.settings import Settings, parse_object

_SECTIONS = ["model", "search", "engine"]
_MODEL_KEYS = ["bos_token_id", "eos_token_id", "pad_token_id", "context_length", "decoder"]
_SESSION_KEYS = ["intra_op_num_threads", "inter_op_num_threads", "provider_options"]


def checked_provider(name: str) -> str:
    checked_type("the provider", name, str, "a string")
    if (short := name.lower().removesuffix("executionprovider")) not in ("cpu", "cuda"):
        raise InputError(f"the provider is {shown(name)}, but kvext has only 'cpu' and 'cuda'")
    return short


class Config:
    """From any source that a Model takes. A model takes it as it then stands."""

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
        SearchOptions(max_length=1).updated(changes.section("search").values)
        self.description = self.description.overlaid(changes.values)

    def clear_providers(self) -> None:
        """With none, the model runs on the CPU."""
        self._set_providers({})

    def append_provider(self, provider: str) -> None:
        """Either "cpu" or "cuda". The first in the list is the model's device."""
        providers = self._providers() or {}
        providers.setdefault(checked_provider(provider), {})
        self._set_providers(providers)

    def set_provider_option(self, provider: str, key: str, value: str) -> None:
        """Appends the provider if it is new. Only CUDA's "device_id" has an effect."""
        checked_type("key", key, str, "a string")
        checked_type("value", value, str, "a string")
        providers, name = self._providers() or {}, checked_provider(provider)
        self._set_providers(providers | {name: providers.get(name, {}) | {key: value}})

    def device(self) -> str:
        if (providers := self._providers()) is None:
            return "auto"
        names = [checked_provider(name) for name in providers]
        if not names or names[0] == "cpu":
            return "cpu"
        index = next(iter(providers.values())).get("device_id")
        return "cuda" if index is None else f"cuda:{index}"

    def _providers(self) -> dict[str, dict[str, Any]] | None:
        """Each one's options, in order. None if nothing has been said of providers."""
        if "provider_options" not in (session := self.description.session):
            return None
        entries = session.items("provider_options").sections()
        return {
            name.lower(): entry.section(name).values for entry in entries for name in entry.values
        }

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


def _check_keys(settings: Settings, known: list[str], only_near: bool = False) -> None:
    for key in settings.values.keys() - set(known):
        if close := difflib.get_close_matches(key, known, n=1, cutoff=0.8 if only_near else 0.6):
            raise settings.error(f"{key} is unknown: did you mean {close[0]}?")
        if not only_near:
            raise settings.error(f"{key} is unknown")
