"""Printing text that a model or a file supplied."""

import re
import sys
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    """A terminal would obey control characters, so it is shown their codes."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def report(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def show(pieces: Iterable[str], shown: list[str], is_continuation: bool = False) -> None:
    """Print the pieces as they come, and collect them in `shown`."""
    try:
        for piece in pieces:
            shown.append(piece if shown or is_continuation else piece.removeprefix(" "))
            print(_printable(shown[-1]) if sys.stdout.isatty() else shown[-1], end="", flush=True)
        shown.append("")  # an empty reply is still a reply
    finally:
        if shown:
            print()
