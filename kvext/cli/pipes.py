"""Reads standard input, and never holds much more of it than could fit in the model's context."""

import sys

from kvext.errors import InputError
from kvext.text.lengths import MOST_CHARACTERS_A_TOKEN, check_characters
from kvext.text_files import read_text

_MOST_BYTES_A_CHARACTER = 4  # in UTF-8


def read_line(n_tokens: int) -> str:
    """Return the next line, or raise EOFError.

    A line that is not UTF-8, or is too long for a context of `n_tokens`, raises InputError. The
    next call then reads the line after it.
    """
    max_characters = MOST_CHARACTERS_A_TOKEN * n_tokens
    max_bytes = _MOST_BYTES_A_CHARACTER * (max_characters + 1)
    data = sys.stdin.buffer.readline(max_bytes)
    if not data:
        raise EOFError
    if len(data) == max_bytes:
        while data and not data.endswith(b"\n"):
            data = sys.stdin.buffer.readline(max_bytes)
        raise InputError(
            f"the line is too long: the limit for a context of {n_tokens} tokens "
            f"is {max_characters} characters"
        )
    line = read_text(data, "the line")
    check_characters("the line", len(line), n_tokens)
    return line


def read_all(n_tokens: int) -> str:
    """Return all of standard input, unless it is too long for a context of `n_tokens`."""
    max_characters = MOST_CHARACTERS_A_TOKEN * n_tokens
    text = read_text(sys.stdin.buffer, "standard input", max_characters + 1)
    check_characters("the prompt", len(text), n_tokens, is_whole=False)
    return text
