"""Prints text that came from a model or a file, and so may contain control characters."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    """Replace control characters with their codes, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def report(message: str, end: str = "\n") -> None:
    """Print to standard error."""
    print(_printable(message), end=end, file=sys.stderr, flush=True)


def show(text: str, end: str = "\n") -> None:
    """Print to standard output. A pipe or a file gets the text unchanged."""
    print(_printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
