"""How a generator searches."""

from dataclasses import asdict, replace
from typing import Any

from kvext.checks import checked_type
from kvext.errors import InputError
from kvext.model import Model, core_of
from kvext.search.request import Setup
from kvext.setups import grammar_for, speculation_for

_KEEP: Any = object()


class GeneratorParams:
    """A generator takes the options as they stand when it is made."""

    # So that `params.max_length = 9` raises, where it would do nothing.
    __slots__ = "__weakref__", "_model", "_setup"

    def __init__(self, model: Model) -> None:
        self._model = core_of(model)
        self._setup = self._model.default_setup()

    def set_search_options(self, **options: Any) -> None:
        """Change the named options and keep the rest. If one is bad, none changes."""
        new = self._model.updated(self._setup.options, options)
        self._setup = replace(self._setup, options=new)

    def get_search_options(self) -> dict[str, Any]:
        """Every option. Numbers are floats, as in onnxruntime-genai."""
        options = asdict(self._setup.options)
        options["logit_bias"] = dict(options["logit_bias"])
        return {
            name: value if isinstance(value, bool | str | dict) else float(value)
            for name, value in sorted(options.items())
        }

    def set_speculative_options(
        self, *, ngram_size: int = _KEEP, max_draft_tokens: int = _KEEP, draft_model: Any = _KEEP
    ) -> None:
        """Draft tokens with a smaller model, or else from n-grams of the context. It changes the
        speed, and not the text. Options that are not named keep their values."""
        small = core_of(draft_model) if isinstance(draft_model, Model) else draft_model
        given = {
            "ngram_size": ngram_size,
            "max_draft_tokens": max_draft_tokens,
            "draft_model": small,
        }
        changes = {name: value for name, value in given.items() if value is not _KEEP}
        new = speculation_for(self._model, self._setup.speculation, changes)
        self._setup = replace(self._setup, speculation=new)

    def get_speculative_options(self) -> dict[str, float]:
        """`ngram_size` and `max_draft_tokens`."""
        names = "max_draft_tokens", "ngram_size"
        return {name: float(getattr(self._setup.speculation, name)) for name in names}

    def set_guidance(
        self, type: str, data: str | dict[str, Any], enable_ff_tokens: bool = False
    ) -> None:
        """Hold generated text to a "json_schema", "regex" or "lark_grammar". Two empty strings
        lift it. With `enable_ff_tokens`, tokens that the grammar forces share one forward pass."""
        grammar = grammar_for(self._model, type, data, enable_ff_tokens)
        self._setup = replace(self._setup, grammar=grammar)


def setup_for(model: Model, params: GeneratorParams) -> Setup:
    target = core_of(model)
    checked_type("params", params, GeneratorParams, "a kvext.GeneratorParams")
    setup = params._setup  # noqa: SLF001
    if (setup.grammar or setup.speculation.draft_runtime) and setup.runtime is not target.runtime:
        raise InputError(
            "params holds guidance or a draft model for another model: make it from this one"
        )
    options = target.updated(setup.options, {})
    setup = replace(setup, runtime=target.runtime, ids=target.token_ids, options=options)
    setup.check()
    return setup
