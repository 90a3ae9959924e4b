"""Generates a reply and prints it as it comes, for `kvext chat` and `kvext generate`."""

import sys
import time
from collections.abc import Iterable, Sequence

from kvext.cli.terminal import report, show
from kvext.generator import Generator, stream_text
from kvext.text.chat import ChatPrompt
from kvext.text.reply import Reply
from kvext.text.reply_parser import ReplyParser
from kvext.text.stop_strings import checked_stop


def print_reply(
    generator: Generator,
    prompt: ChatPrompt,
    parser: ReplyParser,
    max_new_tokens: int,
    stop: Sequence[str] = (),
) -> bool:
    """Print the reply of a generator that holds the prompt. Return whether a limit cut it short.

    Standard error is told of such a cut and, if it is a terminal, of the reply's speed.
    """
    # Unlike `Generator.stream`, this spells out the special tokens that the parser must see.
    visible = prompt.visible_special_tokens
    reply = Reply(generator.core.codec, prompt.tokens, max_new_tokens, checked_stop(stop), visible)
    start = time.perf_counter()
    _print_pieces(stream_text(generator, reply), parser)
    seconds = time.perf_counter() - start

    n_tokens = len(reply.tokens)
    is_cut = generator.stop_reason() == "length"
    if is_cut and n_tokens >= max_new_tokens:
        report(f"kvext: the reply was cut short by --max-new-tokens {max_new_tokens}")
    elif is_cut:
        length = generator.token_count()
        report(f"kvext: the reply was cut short by --max-length, or the context, of {length}")
    if sys.stderr.isatty() and n_tokens:
        noun = "token" if n_tokens == 1 else "tokens"
        report(f"({n_tokens} {noun}, {n_tokens / seconds:.1f} tokens/s)")
    return is_cut


def _print_pieces(pieces: Iterable[str], parser: ReplyParser) -> None:
    """Print the reply's content to standard output, and its reasoning to standard error."""
    last_kind = None

    def print_parts(text: str, is_last: bool) -> None:
        nonlocal last_kind
        for part in parser.add(text, is_last):
            if part.kind == "reasoning":
                report(part.text, end="")
            else:
                if last_kind == "reasoning":
                    report("")
                show(part.text, end="")
            last_kind = part.kind

    has_ended = False
    try:
        for piece in pieces:
            print_parts(piece, is_last=False)
        print_parts("", is_last=True)
        has_ended = True
    finally:  # end the open lines, even after Ctrl-C or an error
        if last_kind == "reasoning":
            report("")
        if has_ended or parser.content:
            show("")
