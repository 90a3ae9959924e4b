"""`kvext generate`"""

from argparse import Namespace

from kvext.adapters import Adapters
from kvext.checks import checked_text
from kvext.cli import batch, pipes, terminal
from kvext.cli.flags import (
    json_schema,
    load_model,
    new_generator,
    search_options,
    split_adapters,
    system_messages,
)
from kvext.errors import InputError
from kvext.model import core_of
from kvext.text.lengths import check_characters


def run(flags: Namespace) -> int:
    if flags.input is not None and flags.output is not None and flags.prompt is None:
        return batch.run(flags)
    for_files = flags.input, flags.output, flags.batch_size
    if flags.prompt is None or flags.resume or flags.overwrite or set(for_files) != {None}:
        raise InputError("give either a prompt, or --input and --output with their options")
    guidance, (adapter, named) = json_schema(flags), split_adapters(flags.adapter)
    if named:
        raise InputError("--adapter NAME=PATH is for lines of --input to name: give just the PATH")
    model = load_model(flags)
    chat, system = core_of(model).chat, system_messages(flags)
    if (raw := flags.raw or not chat.templates) and system:
        raise InputError("--system needs a chat template, and none is in use")
    generator = new_generator(model, **search_options(flags))
    if guidance:
        generator.set_guidance(*guidance)
    if adapter is not None:
        (adapters := Adapters(model)).load(adapter, adapter)
        generator.set_active_adapter(adapters, adapter)
    limit = flags.max_length or core_of(model).search_defaults.max_length
    text = pipes.read_all(limit) if flags.prompt == "-" else flags.prompt
    check_characters("the prompt", len(text), limit)
    if not checked_text("the prompt", text):
        raise InputError("the prompt is empty")
    messages = [*system, {"role": "user", "content": text}]
    generator.append_tokens(
        core_of(model).codec.encode(text, add_special=True) if raw else chat.encode(messages)
    )
    terminal.show(generator.stream(flags.max_new_tokens, flags.stop), [], raw)
    return 0
