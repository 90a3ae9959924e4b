"""Standard input, read no further than a context could hold."""

import io
import sys

from kvext.errors import InputError
from kvext.text.lengths import MOST_CHARACTERS_A_TOKEN, check_characters


def read_line(n_tokens: int) -> str:
    """One line. The rest of one that is too long for `n_tokens` is read past, and never held."""
    if not (line := sys.stdin.readline(most := MOST_CHARACTERS_A_TOKEN * n_tokens + 1)):
        raise EOFError
    size, rest = len(line), line
    while len(rest) == most and not rest.endswith("\n"):
        size += len(rest := sys.stdin.readline(most))
    check_characters("the line", size, n_tokens)
    return line


def read_all(n_tokens: int) -> str:
    text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
    try:
        read = text.read(MOST_CHARACTERS_A_TOKEN * n_tokens + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"standard input must be UTF-8: {error}") from None
    finally:
        text.detach()
    check_characters("the prompt", len(read), n_tokens, is_whole=False)
    return read
