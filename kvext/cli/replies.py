"""Generates a reply and prints it as it comes, for `kvext chat` and `kvext generate`."""

from collections.abc import Iterable, Iterator, Sequence

from kvext.cli.terminal import report, show
from kvext.generator import Generator, stream_text
from kvext.text.chat import ChatPrompt
from kvext.text.codec import Codec
from kvext.text.reply import Reply
from kvext.text.reply_parser import ReplyParser
from kvext.text.stop_strings import checked_stop


def stream_reply(
    generator: Generator,
    codec: Codec,
    prompt: ChatPrompt,
    max_new_tokens: int,
    stop: Sequence[str] = (),
) -> Iterator[str]:
    """Yield the reply's text, from a generator that holds the prompt.

    Unlike `Generator.stream`, this spells out the special tokens that the reply's parser must see.
    """
    reply = Reply(
        codec, prompt.tokens, max_new_tokens, checked_stop(stop), prompt.visible_special_tokens
    )
    return stream_text(generator, reply)


def print_reply(pieces: Iterable[str], parser: ReplyParser) -> None:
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
