"""The errors that kvext raises."""

import importlib
import reprlib
from typing import Any


class InputError(ValueError, RuntimeError):
    """A value is bad. It is also a RuntimeError, which scripts for onnxruntime-genai catch."""


class CacheFullError(RuntimeError):
    """The page pool cannot grow. Every generator is left as it was."""


class TerminatedError(RuntimeError):
    """Another thread has cancelled the generator."""


def shown(value: object) -> str:
    """Return a repr for an error message, which is short whatever the value."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "too long to show"


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that says how to install its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}, from kvext's extra {extra!r}: "
            f'run pip install ".[{extra}]" in a clone of kvext'
        ) from error
