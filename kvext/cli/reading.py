"""Messages from a terminal."""

import re
from collections.abc import Callable
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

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
