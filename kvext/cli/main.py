"""Parses the command line, and reports errors as one line."""

import argparse
import importlib
from collections.abc import Sequence

from kvext.cli.terminal import report
from kvext.errors import CacheFullError, InputError
from kvext.system import console
from kvext.version import __version__

_MODEL_HELP = "a folder, a GGUF file, or a Hugging Face hub id: ORG/REPO[/PATH]"
_REVISION_HELP = "of a hub id: a branch, a tag or a commit"


def _add_model_arguments(
    parser: argparse.ArgumentParser, temperature: float, serves: bool = False
) -> None:
    add = parser.add_argument
    # The server has OpenAI's defaults for whatever a request leaves out.
    default_length = "no limit in a chat" if serves else "512"
    default_top_k = "0" if serves else "the model's, or 50"
    default_top_p = "1" if serves else "the model's, or 1"
    add("model", help=_MODEL_HELP)
    add("--revision", metavar="NAME", help=_REVISION_HELP)
    add("--system", metavar="TEXT", help="a system prompt")
    add(
        "--max-new-tokens",
        type=int,
        default=None if serves else 512,
        metavar="N",
        help=f"in a reply (default: {default_length})",
    )
    add("--max-length", type=int, metavar="N", help="tokens in all (default: the model's context)")
    add("--temperature", type=float, default=temperature, help="0 is greedy (default: %(default)g)")
    add("--top-k", type=int, metavar="K", help=f"0 is off (default: {default_top_k})")
    add("--top-p", type=float, metavar="P", help=f"1 is off (default: {default_top_p})")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--dtype", default="auto", choices=["auto", "float32"], help="float32: reference precision")
    add("--quantize", choices=["int8", "int4"], help="smaller, faster weights")
    add("--threads", type=int, metavar="N", help="on the CPU (default: its cores, or their quota)")
    add("--cache-dtype", default="auto", choices=["auto", "int8"], help="int8: half the K/V")
    add("--max-cache-bytes", type=int, metavar="N", help="for K/V (default: what memory allows)")
    add("--cache-dir", metavar="FOLDER", help="keep K/V there, for later runs (default: nowhere)")
    add(
        "--max-disk-bytes",
        type=int,
        metavar="N",
        help="the most that --cache-dir may hold (default: a tenth of the free space)",
    )


def _add_speculation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation, which changes the speed and not the text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--ngram-size", type=int, metavar="N", help="draft what followed the last N tokens before")
    add("--draft-model", metavar="MODEL", help="draft with a smaller model of the same vocabulary")


def _add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    prompt = add("prompt", help="follows any piped text; - is only that text; none with --input")
    prompt.required = False  # with nargs="?", argparse would lose a prompt that follows a flag
    add("--image", action="append", default=[], metavar="FILE", help="an image; may be repeated")
    add("--raw", action="store_true", help="continue the text: no chat template")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a reply; may be repeated")
    add("--json-schema", metavar="FILE", help="hold each reply to this schema")
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="[NAME=]PATH",
        help="a LoRA folder; with a name, for lines of --input to choose",
    )
    add = parser.add_argument_group("a file of prompts").add_argument
    add("--input", metavar="FILE", help='JSON Lines, each with a "prompt" or "messages"')
    add("--output", metavar="FILE", help="JSON Lines: each input line with its result")
    add("--resume", action="store_true", help="finish an output that was cut short")
    add("--overwrite", action="store_true", help="replace an output that exists")
    add("--batch-size", type=int, metavar="N", help="prompts that run at once (default: 32)")


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the server")
    add = group.add_argument
    add("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add_key = group.add_mutually_exclusive_group().add_argument
    add_key(
        "--api-key",
        action="append",
        metavar="KEY",
        help="that clients must send; may be repeated (default: $KVEXT_API_KEY, or none)",
    )
    add_key("--no-api-key", action="store_true", help="let in anyone who can reach the server")
    add(
        "--cors-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="of a web page that may use the server; may be repeated",
    )
    add(
        "--served-model-name",
        action="append",
        metavar="NAME",
        help="that requests call the model; may be repeated (default: MODEL)",
    )
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA folder, which requests choose as their model; may be repeated",
    )
    add("--batch-size", type=int, metavar="N", help="replies that run at once (default: 32)")
    add(
        "--max-queue",
        type=int,
        default=256,
        metavar="N",
        help="replies that may be running or waiting (default: %(default)s)",
    )


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvext", description="Run a local language model.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kvext {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(command=name)
        return added

    generate = command("generate", "answer one prompt, or a file of them")
    _add_model_arguments(generate, temperature=0)
    _add_speculation_arguments(generate)
    _add_prompt_arguments(generate)
    chat = command("chat", "chat, with /undo, /retry, /clear, /image, /save and /load")
    _add_model_arguments(chat, temperature=0.7)
    _add_speculation_arguments(chat)
    chat.add_argument("--adapter", metavar="PATH", help="a LoRA folder")
    chat.set_defaults(batch_size=None)  # `search_options` reads this flag, which a chat lacks
    serve = command("serve", "answer OpenAI's and Anthropic's clients over HTTP")
    _add_model_arguments(serve, temperature=1, serves=True)
    _add_speculation_arguments(serve)
    _add_server_arguments(serve)
    info = command("info", "describe a model, or else the version, instruction set and CUDA build")
    info.add_argument("model", nargs="?", help=_MODEL_HELP)
    info.add_argument("--revision", metavar="NAME", help=_REVISION_HELP)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    console.prepare_streams()
    flags = new_parser().parse_args(arguments)
    try:
        command = importlib.import_module(f"kvext.cli.{flags.command}")
        return int(command.run(flags))
    except (InputError, CacheFullError, ImportError, OSError, UnicodeError) as error:
        if console.has_lost_reader(error):
            console.discard_output()  # or Python's last flush would complain
            return 141  # as a shell reports SIGPIPE
        report(f"kvext: {error}")
        return 1
    except KeyboardInterrupt:
        return 130  # as a shell reports SIGINT
