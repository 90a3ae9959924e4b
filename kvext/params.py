"""How a generator searches."""

from dataclasses import asdict, replace
from typing import Any

from kvext.errors import InputError, checked_flag, checked_text, checked_type, checked_whole
from kvext.model import Model
from kvext.runtime.runtime import Runtime
from kvext.search.guidance import Grammar, compile_grammar
from kvext.search.setup import Setup
from kvext.search.speculation import MOST_DRAFT_TOKENS, MOST_NGRAM_SIZE, Speculation

_KEEP: Any = object()


class GeneratorParams:
    """A generator takes the options as they stand when it is made."""

    # So that `params.max_length = 9` raises, where it would do nothing.
    __slots__ = "__weakref__", "_grammar", "_model", "_options", "_speculation"

    def __init__(self, model: Model) -> None:
        checked_type("model", model, Model, "a kvext.Model")
        self._model = model
        self._options = model._search_defaults
        self._grammar: Grammar | None = None
        self._speculation = Speculation()

    def set_search_options(self, **options: Any) -> None:
        """Change the named options and keep the rest. If one is bad, none changes."""
        self._options = self._options.updated(options, self._model._context_length)

    def get_search_options(self) -> dict[str, float | bool | str]:
        """Every option. Numbers are floats, as in onnxruntime-genai."""
        return {
            name: value if isinstance(value, bool | str) else float(value)
            for name, value in sorted(asdict(self._options).items())
        }

    def set_speculative_options(
        self, *, ngram_size: int = _KEEP, max_draft_tokens: int = _KEEP, draft_model: Any = _KEEP
    ) -> None:
        """Draft tokens with a smaller model, or else from n-grams of the context. It changes the
        speed, and not the text. Options that are not named keep their values."""
        new = self._speculation
        if ngram_size is not _KEEP:
            new = replace(
                new, ngram_size=checked_whole("ngram_size", ngram_size, 0, MOST_NGRAM_SIZE)
            )
        if max_draft_tokens is not _KEEP:
            most = checked_whole("max_draft_tokens", max_draft_tokens, 1, MOST_DRAFT_TOKENS)
            new = replace(new, max_draft_tokens=most)
        if draft_model is not _KEEP:
            new = replace(new, draft_runtime=self._draft_runtime(draft_model))
        self._speculation = new

    def get_speculative_options(self) -> dict[str, float]:
        """`ngram_size` and `max_draft_tokens`."""
        names = "max_draft_tokens", "ngram_size"
        return {name: float(getattr(self._speculation, name)) for name in names}

    def set_guidance(self, type: str, data: str, enable_ff_tokens: bool = False) -> None:
        """Hold generated text to a "json_schema", "regex" or "lark_grammar". Two empty strings
        lift it. With `enable_ff_tokens`, tokens that the grammar forces share one forward pass."""
        checked_type("type", type, str, "a string")
        checked_text("data", data)
        skips_forced = checked_flag("enable_ff_tokens", enable_ff_tokens)
        if bool(type) != bool(data):
            raise InputError("set_guidance needs both type and data, or neither")
        if not type:
            self._grammar = None
            return
        vocabulary, size = (
            self._model._guidance_vocabulary,
            self._model._runtime.architecture.vocab_size,
        )
        self._grammar = compile_grammar(type, data, skips_forced, vocabulary, size)

    def _draft_runtime(self, small: Model | None) -> Runtime | None:
        if small is None:
            return None
        checked_type("draft_model", small, Model, "a kvext.Model or None")
        ours, theirs = (m._runtime.architecture.vocab_size for m in (self._model, small))
        if ours != theirs:
            raise InputError(
                f"draft_model has a vocabulary of {theirs} ids, but must have the model's {ours}"
            )
        return small._runtime

    def _setup(self, model: Model) -> Setup:
        if (self._grammar or self._speculation.draft_runtime) and model is not self._model:
            raise InputError(
                "params holds guidance or a draft model for another model: make it from this one"
            )
        options = self._options.updated({}, model._context_length)
        return Setup(model._runtime, model._token_ids, options, self._grammar, self._speculation)
