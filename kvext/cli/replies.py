"""Generates a reply and prints it as it comes, for `kvext chat` and `kvext generate`."""

import itertools
import json
import sys
import time
from collections.abc import Iterable

from kvext.cli.terminal import report, show
from kvext.generator import Generator, stream_parts
from kvext.text.reply import Reply
from kvext.text.reply_scanner import Part


def print_reply(generator: Generator, reply: Reply) -> bool:
    """Print the reply of a generator that holds its prompt. Return whether a limit cut it short.

    Standard error is told of such a cut and, if it is a terminal, of the reply's speed.
    """
    start = time.perf_counter()
    _print_parts(itertools.chain.from_iterable(stream_parts(generator, reply)))
    seconds = time.perf_counter() - start

    n_tokens = len(reply.tokens)
    is_cut = generator.stop_reason() == "length"
    if is_cut and reply.stop_reason == "length":
        report(f"kvext: the reply was cut short by --max-new-tokens {n_tokens}")
    elif is_cut:
        length = generator.token_count()
        report(f"kvext: the reply was cut short by --max-length, or the context, of {length}")
    if sys.stderr.isatty() and n_tokens:
        noun = "token" if n_tokens == 1 else "tokens"
        report(f"({n_tokens} {noun}, {n_tokens / seconds:.1f} tokens/s)")
    return is_cut


def is_whole_json(text: str) -> bool:
    """Return whether the text before a stop string is a whole JSON document.

    A bare number does not count, because it may have lost its last digits.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return not text[-1].isdigit()


def _print_parts(parts: Iterable[Part]) -> None:
    """Print the reply's content to standard output, and its reasoning to standard error."""
    last_kind = None
    needs_line_end = False
    try:
        for part in parts:
            if part.kind == "reasoning":
                report(part.text, end="")
            else:
                if last_kind == "reasoning":
                    report("")
                needs_line_end = True
                show(part.text, end="")
            last_kind = part.kind
        needs_line_end = True
    finally:  # end the open lines, even after Ctrl-C or an error
        if last_kind == "reasoning":
            report("")
        if needs_line_end:
            show("")
