"""Messages from a terminal, or from a pipe."""

import io
import re
import sys
from collections.abc import Callable
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from kvext.text.lengths import MOST_CHARACTERS_A_TOKEN, check_characters

COMMAND = re.compile(r"/\w+(\s.*)?")


def from_terminal() -> Callable[[], str]:
    """Pasted lines are one message, and the arrow keys bring back earlier ones."""
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # Where the terminal does not bracket a paste, its lines still arrive all at once.
        is_pasted = any(key.key != Keys.CPRResponse for key in event.app.key_processor.input_queue)
        if is_pasted and not COMMAND.fullmatch(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)
    return partial(PromptSession[str](key_bindings=keys, output=output).prompt, "> ")


def from_pipe(n_tokens: int) -> str:
    """One line. The rest of one that is too long for `n_tokens` is read past, and never held."""
    if not (line := sys.stdin.readline(most := MOST_CHARACTERS_A_TOKEN * n_tokens + 1)):
        raise EOFError
    size, rest = len(line), line
    while len(rest) == most and not rest.endswith("\n"):
        size += len(rest := sys.stdin.readline(most))
    check_characters("the line", size, n_tokens)
    return line


def all_of_pipe(n_tokens: int) -> str:
    text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", newline="")
    try:
        read = text.read(MOST_CHARACTERS_A_TOKEN * n_tokens + 1)
    finally:
        text.detach()
    check_characters("the prompt", len(read), n_tokens, is_whole=False)
    return read
