"""The structure of a reply in each chat format.

A reader is a coroutine that consumes a `Scanner`'s text and emits the reply's parts. It is written
as if the whole reply were there, and pauses in `yield from` until more text arrives.
"""

import re
from collections.abc import Callable
from functools import partial

from kvext.text.call_forms import HARMONY, CallForm
from kvext.text.chat_format import ChatFormat
from kvext.text.reply_scanner import Kind, Scanner, Waiting
from kvext.text.toolbox import Toolbox

Reader = Callable[[Scanner], Waiting[None]]


def plain(scanner: Scanner) -> Waiting[None]:
    """Read a reply that is all content."""
    yield from scanner.emit_until("content")


def forced_call(scanner: Scanner) -> Waiting[None]:
    """Read a reply that follows `Toolbox.grammar`, and emit its arguments as they arrive."""
    head, found = yield from scanner.take_until('", "arguments": ')
    if found:
        scanner.emit("call", head.rpartition('"')[2])
        yield from scanner.emit_until("arguments")


def for_format(chat_format: ChatFormat, toolbox: Toolbox, starts_in_reasoning: bool) -> Reader:
    """Return the reader for a reply that no grammar constrains.

    `starts_in_reasoning` says that the prompt has already written the tag that opens reasoning.
    """
    if chat_format.is_harmony:
        return partial(_harmony, toolbox)
    return partial(_tagged, chat_format, toolbox, starts_in_reasoning)


def _tagged(
    chat_format: ChatFormat, toolbox: Toolbox, has_reasoning: bool, scanner: Scanner
) -> Waiting[None]:
    """Read any reasoning, which can only come first, and then content and calls in any order."""
    if (yield from scanner.starts_with(chat_format.reasoning_start)):
        yield from scanner.take_until(chat_format.reasoning_start)
        has_reasoning = True
    if has_reasoning:
        yield from scanner.skip_whitespace()
        yield from scanner.emit_until("reasoning", chat_format.reasoning_end)
        yield from scanner.skip_whitespace()
    elif chat_format.adds_leading_space:
        yield from scanner.skip_one_space()

    form = chat_format.call_form
    if not toolbox.schemas:
        yield from plain(scanner)
    elif form.opening:
        while (yield from scanner.emit_until("content", form.opening)):
            yield from _calls(scanner, form, toolbox)
    elif (yield from scanner.starts_with("{")):  # a call with no tags is the whole reply
        yield from _calls(scanner, form, toolbox)
    else:
        yield from plain(scanner)


def _calls(scanner: Scanner, form: CallForm, toolbox: Toolbox) -> Waiting[None]:
    """Read from just after an opening tag to the end of its calls.

    A closing tag may stand inside an argument, so text that does not parse is tried again up to the
    next closing tag. Text that never becomes a call is emitted as content.
    """
    unparsed = ""
    while True:
        more, is_closed = yield from scanner.take_until(form.closing)
        calls = toolbox.parse_calls(form, unparsed + more)
        malformed = ""
        if not calls and unparsed and form.opening in more:
            # The earlier text may be a malformed call, with a good one after it.
            malformed, _, last = (form.opening + unparsed + more).rpartition(form.opening)
            calls = toolbox.parse_calls(form, last)
        if calls:
            scanner.emit("content", malformed.rstrip())
            scanner.emit_calls(calls)
            yield from scanner.skip_whitespace()
            return
        if not is_closed:
            scanner.emit("content", form.opening + unparsed + more)
            return
        unparsed += more + form.closing


def _harmony(toolbox: Toolbox, scanner: Scanner) -> Waiting[None]:
    """Read gpt-oss's reply: several messages, each with a header for its channel and recipient."""
    while True:
        header, found = yield from scanner.take_until(HARMONY.opening)
        if not found:
            is_unfinished_header = re.search(r"<\|channel\|>|^assistant|^ to\b", header)
            if not is_unfinished_header:
                scanner.emit("content", header)
            return
        recipient = re.search(r"to=functions\.([\w.-]+)", header)
        if recipient:
            arguments, _ = yield from scanner.take_until(HARMONY.closing)
            as_json = f'{{"name": "{recipient[1]}", "arguments": {arguments}}}'
            calls = toolbox.parse_calls(HARMONY, as_json)
            if calls:
                scanner.emit_calls(calls)
            else:
                scanner.emit("content", arguments)
        else:
            kind: Kind = "reasoning" if "analysis" in header else "content"
            yield from scanner.emit_until(kind, HARMONY.closing)
