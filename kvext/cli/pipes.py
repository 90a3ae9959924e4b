"""Reads standard input, and never holds much more of it than could fit in the model's context."""

import sys

from kvext.cli.terminal import report
from kvext.errors import InputError
from kvext.system import console
from kvext.text.lengths import MOST_CHARACTERS_A_TOKEN, check_characters
from kvext.text_files import read_text

_MOST_BYTES_A_CHARACTER = 4  # in UTF-8
_SECONDS_FOR_AN_IDLE_PIPE = 1.0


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


def read_if_piped(n_tokens: int) -> str:
    """Return any text that is piped in beside a prompt, and never hang on a pipe that is idle.

    An earlier command of a pipeline may take as long as it needs, since the shell waits for it too.
    """
    if not console.is_input_redirected():
        return ""
    while True:
        # Ask this first, or a command that writes and ends between the two calls would be missed.
        is_expected = console.is_in_pipeline()
        if console.wait_for_input(_SECONDS_FOR_AN_IDLE_PIPE):
            return read_all(n_tokens)
        if not is_expected:
            report("kvext: nothing has come on standard input, so the prompt goes without it")
            return ""
