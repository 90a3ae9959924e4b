"""How a generator searches."""

from dataclasses import asdict
from typing import Any

from kvext.errors import InputError, checked_type
from kvext.model import Model
from kvext.search.guidance import Grammar, compile_grammar


class GeneratorParams:
    """A generator takes the options as they stand when it is made."""

    def __init__(self, model: Model) -> None:
        checked_type("model", model, Model, "a kvext.Model")
        self._model = model
        self._options = model._search_defaults
        self._grammar: Grammar | None = None

    def set_search_options(self, **options: Any) -> None:
        """Change the named options and keep the rest. If one is bad, none changes."""
        self._options = self._options.updated(options, self._model._context_length)

    def get_search_options(self) -> dict[str, float | bool]:
        """Every option. Numbers are floats, as in onnxruntime-genai."""
        return {
            name: value if isinstance(value, bool) else float(value)
            for name, value in sorted(asdict(self._options).items())
        }

    def set_guidance(self, type: str, data: str, enable_ff_tokens: bool = False) -> None:
        """Hold generated text to a "json_schema", "regex" or "lark_grammar". Two empty strings
        lift it. With `enable_ff_tokens`, tokens that the grammar forces share one forward pass."""
        checked_type("type", type, str, "a string")
        checked_type("data", data, str, "a string")
        if bool(type) != bool(data):
            raise InputError("set_guidance needs both type and data, or neither")
        if not type:
            self._grammar = None
            return
        vocabulary, size = (
            self._model._guidance_vocabulary,
            self._model._runtime.architecture.vocab_size,
        )
        self._grammar = compile_grammar(type, data, bool(enable_ff_tokens), vocabulary, size)
