"""`kvext generate`: answers one prompt, or hands a file of prompts to `batch`."""

from argparse import Namespace
from pathlib import Path

from kvext.checks import checked_text
from kvext.cli import batch, pipes, progress
from kvext.cli.flags import (
    json_schema,
    load_adapter,
    load_model,
    new_generator,
    search_options,
    speculative_options,
    split_adapters,
    system_messages,
)
from kvext.cli.replies import is_whole_json, print_reply
from kvext.cli.terminal import report
from kvext.errors import InputError
from kvext.generator import image_reader, set_speculation
from kvext.model import core_of
from kvext.scheduling.prompts import ids_of
from kvext.text.chat_images import GivenImage
from kvext.text.lengths import check_characters
from kvext.text.reply import Reply
from kvext.text.reply_parser import ParsedReply
from kvext.text.stop_strings import checked_stop
from kvext.vision.pictures import open_pictures


def run(flags: Namespace) -> int:
    if flags.input is not None and flags.output is not None and flags.prompt is None:
        if flags.image:
            raise InputError('--image is for one prompt: put a line\'s images in its "messages"')
        return batch.run(flags)
    if flags.prompt is None or _has_batch_flags(flags):
        raise InputError("give either a prompt, or --input and --output with their options")
    guidance = json_schema(flags)
    adapter, named_adapters = split_adapters(flags.adapter)
    if named_adapters:
        raise InputError("--adapter NAME=PATH is for lines of --input to name: give just the PATH")
    files = [GivenImage(f"--image {path:.200}", Path(path)) for path in flags.image]
    # Each file is read once, since it may be a pipe, and is checked before the model loads.
    images = [{"type": "image", "image": each.content} for each in open_pictures(files)]

    model = load_model(flags)
    core = core_of(model)
    system = system_messages(flags)
    is_raw = flags.raw or not core.chat.templates
    if is_raw and (system or images):
        flag = "--system" if system else "--image"
        raise InputError(f"{flag} needs a chat template, and none is in use")
    generator = new_generator(model, **search_options(flags))
    set_speculation(generator, speculative_options(flags, model))
    if guidance:
        generator.set_guidance(*guidance)
    if adapter is not None:
        generator.set_active_adapter(load_adapter(model, adapter), adapter)

    max_length = flags.max_length or core.defaults.max_length
    text = _prompt_text(flags.prompt, max_length)
    if is_raw:
        chat = None
        tokens = ids_of(core, "the prompt", text)
    else:
        chat = core.chat.prompt(
            [{"role": "user", "content": [*images, {"type": "text", "text": text}]}],
            max_length=max_length,
            default_system=system,
            is_guided=guidance is not None,
            image_reader=image_reader(generator),
        )
        tokens = chat.tokens
    reply = Reply(core.codec, tokens, flags.max_new_tokens, checked_stop(flags.stop), chat)
    progress.prefill(generator, tokens, chat.images if chat else ())
    is_cut = print_reply(generator, reply)
    if guidance and reply.stop_reason == "stop":
        is_cut = not is_whole_json(ParsedReply(reply.parts).content)
        if is_cut:
            report("kvext: the JSON document was cut short by --stop")
    return int(is_cut and guidance is not None)  # Half a JSON document is of no use to a caller.


def _has_batch_flags(flags: Namespace) -> bool:
    has_value = any(value is not None for value in (flags.input, flags.output, flags.batch_size))
    return bool(has_value or flags.resume or flags.overwrite)


def _prompt_text(argument: str, max_length: int) -> str:
    """Return any piped text, a blank line and the argument. "-" is standard input alone."""
    if argument == "-":
        text = pipes.read_all(max_length)
    else:
        piped = pipes.read_if_piped(max_length).rstrip()
        text = "\n\n".join(part for part in (piped, argument) if part)
    check_characters("the prompt", len(text), max_length)
    if not checked_text("the prompt", text):
        raise InputError("the prompt is empty")
    return text
