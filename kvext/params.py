"""How a generator searches."""

from dataclasses import asdict
from typing import Any

from kvext.errors import checked_type
from kvext.model import Model


class GeneratorParams:
    """A generator takes the options as they stand when it is made."""

    def __init__(self, model: Model) -> None:
        checked_type("model", model, Model, "a kvext.Model")
        self._options = model._search_defaults
        self._context_length = model._runtime.architecture.context_length

    def set_search_options(self, **options: Any) -> None:
        """Change the named options and keep the rest. If one is bad, none changes."""
        self._options = self._options.updated(options, self._context_length)

    def get_search_options(self) -> dict[str, float | bool]:
        """Every option. Numbers are floats, as in onnxruntime-genai."""
        return {
            name: value if isinstance(value, bool) else float(value)
            for name, value in sorted(asdict(self._options).items())
        }
