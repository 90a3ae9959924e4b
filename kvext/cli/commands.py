"""What each command does."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterable

import torch

import kvext
from kvext.cli.conversation import Message, encode_chat, reply
from kvext.errors import InputError, checked_int
from kvext.ops import devices, native

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CHAT_HELP = "/undo takes back the last exchange, /retry answers again, /quit leaves"


def _printable(text: str) -> str:
    """A terminal would obey control characters, so it is shown their codes."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def report(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def _show(pieces: Iterable[str], shown: list[str], is_continuation: bool = False) -> None:
    """Print the pieces as they come, and collect them in `shown`."""
    try:
        for piece in pieces:
            shown.append(piece if shown or is_continuation else piece.removeprefix(" "))
            print(_printable(shown[-1]) if sys.stdout.isatty() else shown[-1], end="", flush=True)
        shown.append("")  # an empty reply is still a reply
    finally:
        if shown:
            print()


def _load(options: argparse.Namespace) -> tuple[kvext.Generator, kvext.Tokenizer, list[Message]]:
    checked_int("--max-new-tokens", options.max_new_tokens, low=1)
    model = kvext.Model(options.model, options.device, options.dtype, options.quantize)
    params = kvext.GeneratorParams(model)
    given = {"top_k": options.top_k, "top_p": options.top_p, "random_seed": options.seed}
    params.set_search_options(
        do_sample=True,
        temperature=options.temperature,
        **{name: value for name, value in given.items() if value is not None},
    )
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return kvext.Generator(model, params), kvext.Tokenizer(model), system


def generate(options: argparse.Namespace) -> None:
    text = sys.stdin.buffer.read().decode("utf-8-sig") if options.prompt == "-" else options.prompt
    if not text:
        raise InputError("the prompt is empty")
    generator, tokenizer, system = _load(options)
    if is_raw := options.raw or not tokenizer._templates:
        if system:
            raise InputError("--system needs a chat template, and none is in use")
        tokenizer.encode(text)  # refuses what is not valid text
        prompt = tokenizer._codec.encode(text, add_special=True)
    else:
        prompt = encode_chat(tokenizer, [*system, {"role": "user", "content": text}])
    _show(reply(generator, tokenizer, prompt, options.max_new_tokens), [], is_raw)


def chat(options: argparse.Namespace) -> None:
    generator, tokenizer, system = _load(options)
    if not tokenizer._templates:
        raise InputError(f"{options.model} has no chat template: use `kvext generate`")
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
        report(_CHAT_HELP)
    history: list[Message] = []

    def answer(asked: list[Message]) -> None:
        shown: list[str] = []
        try:
            prompt = encode_chat(tokenizer, system + asked)
            _show(reply(generator, tokenizer, prompt, options.max_new_tokens), shown)
        except InputError as error:
            report(f"{error}; the conversation is unchanged")
            return
        except KeyboardInterrupt:
            report("(interrupted)")
        if shown:
            history[:] = [*asked, {"role": "assistant", "content": "".join(shown)}]

    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            report("\n(/quit or Ctrl-D leaves)")
            continue
        if line == "/quit":
            return
        if line in ("/undo", "/retry") and not history:
            report(f"there is nothing to {line[1:]}")
        elif line == "/undo":
            del history[-2:]
            report("(undone)")
        elif line == "/retry":
            answer(history[:-1])
        elif re.fullmatch(r"/\w+|/(undo|retry|quit)\s.*", line):
            report(_CHAT_HELP)
        elif line:
            answer([*history, {"role": "user", "content": line}])


def info(options: argparse.Namespace) -> None:
    try:
        device = devices.choose_device("cuda")
        gpu = f"{device}, {torch.cuda.get_device_name(device)}"
    except InputError:
        gpu = "none"
    print(f"kvext            {kvext.__version__}")
    print(f"torch            {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"instruction set  {native.instruction_set}")
    print(f"CUDA build       {native.cuda_build() if native.has_cuda_build() else 'none'}")
    print(f"CUDA device      {gpu}")
