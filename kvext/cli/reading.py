"""Reads a chat's messages from a terminal, with line editing."""

import re
from collections.abc import Callable
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

COMMAND = re.compile(r"/\w+(\s.*)?")


def from_terminal() -> Callable[[], str]:
    """Return a function that prompts for a message and returns it.

    Pasted lines make one message, and the arrow keys bring back earlier messages.
    """
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # Some terminals do not bracket a paste. Its lines still arrive all at once, so we take
        # Enter for part of a paste if more keys are waiting. A cursor position report is no key.
        is_pasted = any(key.key != Keys.CPRResponse for key in event.app.key_processor.input_queue)
        if is_pasted and not COMMAND.fullmatch(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)
    session = PromptSession[str](key_bindings=keys, output=output)
    return partial(session.prompt, "> ")
