"""The options that a generator is made with."""

from typing import Any

from kvext.arguments import with_guidance, with_speculation
from kvext.checks import checked_type
from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.genai import IGNORED_OPTIONS, ignored_options
from kvext.model import Model, core_of
from kvext.options import Options

_KEEP: Any = object()


class GeneratorParams:
    """Holds a generator's options. A generator takes them as they stand when it is made."""

    # With slots, `params.max_length = 9` raises instead of doing nothing.
    __slots__ = "__weakref__", "_ignored", "core", "options"

    def __init__(self, model: Model) -> None:
        self.core = core_of(model)
        self.options = self.core.defaults
        exported = self.core.description.genai.section("search").values
        self._ignored = IGNORED_OPTIONS | ignored_options(exported)

    def set_search_options(self, **options: Any) -> None:
        """Change the named options and keep the rest. If one is bad, none changes."""
        self.options = self.core.with_search_options(self.options, options)
        self._ignored |= ignored_options(options)

    def get_search_options(self) -> dict[str, Any]:
        """Return every search option. Numbers are floats, as in onnxruntime-genai."""
        options = self.options.search_options() | self._ignored
        options["logit_bias"] = dict(options["logit_bias"])
        return {
            name: value if isinstance(value, bool | str | dict) else float(value)
            for name, value in sorted(options.items())
        }

    def set_speculative_options(
        self, *, ngram_size: int = _KEEP, max_draft_tokens: int = _KEEP, draft_model: Any = _KEEP
    ) -> None:
        """Draft tokens with a smaller model, or else from n-grams of the context.

        This changes the speed, and not the text. Options that are not named keep their values.
        """
        given = {
            "ngram_size": ngram_size,
            "max_draft_tokens": max_draft_tokens,
            "draft_model": draft_model,
        }
        changes = {name: value for name, value in given.items() if value is not _KEEP}
        self.options = with_speculation(self.core, self.options, changes)

    def get_speculative_options(self) -> dict[str, float]:
        """Return `ngram_size` and `max_draft_tokens`."""
        names = "max_draft_tokens", "ngram_size"
        return {name: float(getattr(self.options, name)) for name in names}

    def set_guidance(
        self, type: str, data: str | dict[str, Any], enable_ff_tokens: bool = False
    ) -> None:
        """Hold generated text to a "json_schema", a "regex" or a "lark_grammar".

        Two empty strings remove the grammar. With `enable_ff_tokens`, the tokens that the grammar
        forces share one forward pass.
        """
        self.options = with_guidance(self.core, self.options, type, data, enable_ff_tokens)


def options_for(core: ModelCore, params: GeneratorParams) -> Options:
    """Return the params' options, checked for a model that may not be the one they were made of."""
    checked_type("params", params, GeneratorParams, "a kvext.GeneratorParams")
    options = params.options
    if (options.grammar or options.draft_runtime) and params.core is not core:
        raise InputError(
            "params holds guidance or a draft model for another model: make it from this one"
        )
    options = core.with_search_options(options, {})
    options.check_together()
    return options
