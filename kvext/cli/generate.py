"""`kvext generate`"""

import sys
from argparse import Namespace

from kvext.checks import checked_text
from kvext.cli import batch, terminal
from kvext.cli.flags import load_model, new_generator, search_options, system_messages
from kvext.errors import InputError
from kvext.model import loaded


def run(flags: Namespace) -> int:
    if flags.input is not None and flags.output is not None and flags.prompt is None:
        return batch.run(flags)
    for_files = flags.input, flags.output, flags.batch_size
    if (
        flags.prompt is None
        or flags.resume
        or flags.overwrite
        or flags.adapter
        or set(for_files) != {None}
    ):
        raise InputError("give either a prompt, or --input and --output with their options")
    text = sys.stdin.buffer.read().decode("utf-8-sig") if flags.prompt == "-" else flags.prompt
    model = load_model(flags)
    chat, system = loaded(model).chat, system_messages(flags)
    if (raw := flags.raw or not chat.templates) and system:
        raise InputError("--system needs a chat template, and none is in use")
    generator = new_generator(model, **search_options(flags))
    if not checked_text("the prompt", text):
        raise InputError("the prompt is empty")
    messages = [*system, {"role": "user", "content": text}]
    generator.append_tokens(
        loaded(model).codec.encode(text, add_special=True) if raw else chat.encode(messages)
    )
    terminal.show(generator.stream(flags.max_new_tokens, flags.stop), [], raw)
    return 0
