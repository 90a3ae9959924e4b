"""The structure of a reply in each chat format.

A reader is a coroutine that consumes a `Scanner`'s text and emits the reply's parts. It is written
as if the whole reply were there, and pauses in `yield from` until more text arrives.
"""

import re
from collections.abc import Callable
from functools import partial

from kvext.text.call_forms import FUNCTIONARY, HARMONY, CallForm
from kvext.text.chat_format import FUNCTIONARY_TO_USER, ChatFormat
from kvext.text.reply_grammars import bare_call_heads
from kvext.text.reply_scanner import Kind, Scanner, Waiting
from kvext.text.toolbox import Toolbox

Reader = Callable[[Scanner], Waiting[None]]
Forms = dict[str, CallForm]  # the forms in which a reply may call tools, by their opening tags


def plain(scanner: Scanner) -> Waiting[None]:
    """Read a reply that is all content."""
    yield from scanner.emit_until("content")


def forced_call(scanner: Scanner) -> Waiting[None]:
    """Read a reply that follows `reply_grammars.forced_call`, and stream its arguments."""
    head, found = yield from scanner.take_until('", "arguments": ')
    if found:
        scanner.emit("call", head.rpartition('"')[2])
        yield from scanner.emit_json_object("arguments")


def for_format(
    chat_format: ChatFormat, toolbox: Toolbox, starts_in_reasoning: bool, is_guided: bool
) -> Reader:
    """Return the reader for a reply in the model's own format.

    `starts_in_reasoning` says that the prompt has already written the tag that opens reasoning.
    `is_guided` says that the reply follows a grammar, so that its content may be JSON too.
    """
    if chat_format.is_harmony:
        return partial(_harmony, toolbox)
    if chat_format.is_functionary:
        return partial(_functionary, toolbox)
    bare_starts = bare_call_heads(toolbox.schemas) if is_guided else ["{"]
    return partial(_tagged, chat_format, toolbox, starts_in_reasoning, bare_starts)


def for_begun_reply(chat_format: ChatFormat, toolbox: Toolbox, begun: str) -> Reader:
    """Return the reader for a reply that goes on from a text with which the prompt ends."""
    if chat_format.is_harmony or chat_format.is_functionary:
        return plain
    is_reasoning = begun.rfind(chat_format.reasoning_start) > begun.rfind(chat_format.reasoning_end)

    def read(scanner: Scanner) -> Waiting[None]:
        forms = _forms(chat_format, toolbox)
        if is_reasoning:
            yield from _reasoning(scanner, chat_format.reasoning_end, forms, toolbox)
        yield from _content_and_calls(scanner, forms, toolbox)

    return read


def _forms(chat_format: ChatFormat, toolbox: Toolbox) -> Forms:
    # Where two forms have the same opening tag, the template's own is the later, and wins.
    return {form.opening: form for form in chat_format.reply_forms if toolbox.schemas}


def _tagged(
    chat_format: ChatFormat,
    toolbox: Toolbox,
    has_reasoning: bool,
    bare_starts: list[str],
    scanner: Scanner,
) -> Waiting[None]:
    """Read any reasoning, which can only come first, and then content and calls in any order."""
    forms = _forms(chat_format, toolbox)
    if (yield from scanner.starts_with(chat_format.reasoning_start)):
        yield from scanner.take_until(chat_format.reasoning_start)
        has_reasoning = True
    if has_reasoning:
        yield from _reasoning(scanner, chat_format.reasoning_end, forms, toolbox)
    elif chat_format.adds_leading_space:
        yield from scanner.skip_one_space()

    for start in bare_starts if "" in forms else ():
        if (yield from scanner.starts_with(start)):
            yield from _calls(scanner, forms[""], toolbox)  # a call with no tags is the whole reply
    yield from _content_and_calls(scanner, forms, toolbox)


def _reasoning(scanner: Scanner, end: str, forms: Forms, toolbox: Toolbox) -> Waiting[None]:
    """Read reasoning up to its closing tag, or else up to the calls with which the reply ends.

    A model may go from its reasoning straight to a call. It may also draft a call as it reasons,
    so the text from an opening tag on is held back until it is clear which of the two this is.
    """
    yield from scanner.skip_whitespace()
    space, opening = yield from scanner.emit_until("reasoning", end, *forms)
    if opening and opening != end:
        rest, is_closed = yield from scanner.take_until(end)
        held = opening + rest
        if is_closed:
            scanner.emit("reasoning", space + held.rstrip())
        else:
            _emit_unclosed_reasoning(scanner, space, held, forms[opening], toolbox)
    yield from scanner.skip_whitespace()


def _emit_unclosed_reasoning(
    scanner: Scanner, space: str, text: str, form: CallForm, toolbox: Toolbox
) -> None:
    """Emit the end of a reply, from an opening tag in reasoning that was never closed."""
    whole = Scanner()
    whole.feed(text, is_last=True)
    next(_content_and_calls(whole, {form.opening: form}, toolbox), None)
    parts = whole.pop_parts()
    if parts[-1].kind == "arguments":
        if parts[0].kind == "content":
            scanner.emit("reasoning", space)
        for part in parts:
            scanner.emit("reasoning" if part.kind == "content" else part.kind, part.text)
    elif _ends_in_call(form, text):  # it is no valid one
        scanner.emit("content", text)
    else:
        scanner.emit("reasoning", space + text)


def _ends_in_call(form: CallForm, text: str) -> bool:
    """Return whether the text ends with a closing tag, or in a call that has none."""
    last = text.rpartition(form.opening)[2]
    lacks_closing = form.closing not in last and bool(re.match(form.signature, last))
    return lacks_closing or text.rstrip().endswith(form.closing)


def _content_and_calls(scanner: Scanner, forms: Forms, toolbox: Toolbox) -> Waiting[None]:
    while True:
        space, opening = yield from scanner.emit_until("content", *forms)
        if not opening:
            return
        yield from _calls(scanner, forms[opening], toolbox, space)


def _calls(scanner: Scanner, form: CallForm, toolbox: Toolbox, space: str = "") -> Waiting[None]:
    """Read from just after an opening tag to the end of its calls.

    A closing tag may stand inside an argument, so text that does not parse is tried again up to the
    next closing tag. Text that never becomes a call is emitted as content, after the `space` that
    stood before the opening tag.
    """
    text = ""
    while True:
        more, closing = yield from scanner.take_until(form.closing)
        text += more
        if calls := toolbox.parse_calls(form, text):
            scanner.emit_calls(calls)
            yield from scanner.skip_whitespace()
            return
        if not closing:
            _emit_later_calls(scanner, form, toolbox, space, text)
            return
        text += closing


def _emit_later_calls(
    scanner: Scanner, form: CallForm, toolbox: Toolbox, content: str, text: str
) -> None:
    """Emit the rest of a reply, from just after an opening tag that starts no valid call.

    That tag may have started a malformed call, or only have been mentioned. So each later opening
    tag is tried too, unless it may stand in an argument of a call that was cut short.
    """
    may_be_argument = False
    for piece in text.split(form.opening) if form.opening else [text]:
        inside, closing, after = piece.partition(form.closing) if form.closing else (piece, "", "")
        calls = [] if may_be_argument else toolbox.parse_calls(form, inside)
        if calls:
            scanner.emit("content", content.rstrip())
            scanner.emit_calls(calls)
            content = after.lstrip()
        else:
            content += form.opening + piece
            if form.closing and not closing and re.match(form.signature, piece):
                may_be_argument = True
    scanner.emit("content", content)


def _functionary(toolbox: Toolbox, scanner: Scanner) -> Waiting[None]:
    """Read functionary 3.2's reply: parts that each start with a line that names the recipient."""
    to_user = FUNCTIONARY.opening + FUNCTIONARY_TO_USER
    headers = [to_user, *(f"{FUNCTIONARY.opening}{name}\n" for name in toolbox.schemas)]
    header = to_user
    # The prompt has already written the start of the first header.
    for candidate in headers:
        if (yield from scanner.starts_with(candidate.removeprefix(FUNCTIONARY.opening))):
            yield from scanner.take_until(candidate.removeprefix(FUNCTIONARY.opening))
            header = candidate
            break
    while header:
        if header == to_user:
            _, header = yield from scanner.emit_until("content", *headers)
            continue
        arguments, next_header = yield from scanner.take_until(*headers)
        written = header + arguments
        if calls := toolbox.parse_calls(FUNCTIONARY, written.removeprefix(FUNCTIONARY.opening)):
            scanner.emit_calls(calls)
        else:
            scanner.emit("content", written)
        header = next_header


def _harmony(toolbox: Toolbox, scanner: Scanner) -> Waiting[None]:
    """Read gpt-oss's reply: several messages, each with a header for its channel and recipient."""
    while True:
        header, found = yield from scanner.take_until(HARMONY.opening)
        if not found:
            is_unfinished_header = re.search(r"<\|channel\|>|^assistant|^ to\b", header)
            if not is_unfinished_header:
                scanner.emit("content", header)
            return
        # The model also calls tools that it was trained with, such as `python`, in its analysis.
        recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", header)
        if recipient and recipient[1] not in ("assistant", "user"):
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
