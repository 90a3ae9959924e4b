"""Splits a reply's text, as it comes, into reasoning, content and tool calls.

Each reader is a generator that yields when it needs more text, so the parts are the same however
the text is cut into pieces.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

from kvext.text.call_forms import Call, CallForm

T = TypeVar("T")
Waiting = Generator[None, None, T]
Kind = Literal["reasoning", "content", "call", "arguments"]
FindCalls = Callable[[str], list[Call]]


class Part(NamedTuple):
    kind: Kind
    text: str  # of a call, its tool's name; the arguments that follow are that call's


class Splitter:
    def __init__(self, reader: Callable[["Splitter"], Waiting[None]]) -> None:
        self._held, self._is_whole = "", False
        self._parts: list[Part] = []
        self._reading = reader(self)

    def add(self, piece: str, is_last: bool) -> list[Part]:
        self._held, self._is_whole, self._parts = self._held + piece, is_last, []
        next(self._reading, None)
        return self._parts

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def emit_calls(self, calls: list[Call]) -> None:
        for call in calls:
            self.emit("call", call.name)
            self.emit("arguments", json.dumps(call.arguments, ensure_ascii=False))

    def starts_with(self, mark: str) -> Waiting[bool]:
        """Whitespace aside."""
        while len(text := self._held.lstrip()) < len(mark) and mark.startswith(text):
            if self._is_whole:
                break
            yield
        return text.startswith(mark)

    def skip(self, pattern: str) -> Waiting[None]:
        while not self._held.strip() and not self._is_whole:
            yield
        self._held = re.sub(f"^{pattern}", "", self._held)

    def take(self, mark: str) -> Waiting[tuple[str, str]]:
        """The text before the mark, and the mark if it came. An empty mark never does."""
        while not (mark and mark in self._held):
            if self._is_whole:
                rest, self._held = self._held, ""
                return rest, ""
            yield
        before, _, self._held = self._held.partition(mark)
        return before, mark

    def pass_on(self, kind: Kind, mark: str = "") -> Waiting[bool]:
        """Emits the text up to the mark, less the whitespace before it. Returns whether it came."""
        while not ((mark and mark in self._held) or self._is_whole):
            text = self._held
            if mark:
                n_open = next(n for n in reversed(range(len(mark))) if text.endswith(mark[:n]))
                text = text[: len(text) - n_open].rstrip()
            self.emit(kind, text)
            self._held = self._held[len(text) :]
            yield
        before, found = yield from self.take(mark)
        self.emit(kind, before.rstrip() if found else before)
        return bool(found)


def plain(text: Splitter) -> Waiting[None]:
    yield from text.pass_on("content")


def forced_call(text: Splitter) -> Waiting[None]:
    """A grammar has held it to `{"name": "...", "arguments": `, and then the arguments."""
    head, found = yield from text.take('", "arguments": ')
    if found:
        text.emit("call", head.rpartition('"')[2])
        yield from text.pass_on("arguments")


def marked(
    text: Splitter,
    thought: tuple[str, str],
    is_thinking: bool,
    space: str,
    form: CallForm | None,
    find_calls: FindCalls,
) -> Waiting[None]:
    """Reasoning can only come first. `is_thinking` says that the prompt has already opened it.
    `space` is what the vocabulary puts before a text."""
    if (yield from text.starts_with(thought[0])):
        yield from text.take(thought[0])
        is_thinking = True
    if is_thinking:
        yield from text.skip(r"\s+")
        yield from text.pass_on("reasoning", thought[1])
    yield from text.skip(r"\s+" if is_thinking else space)
    if form and form.opening:
        while (yield from text.pass_on("content", form.opening)):
            yield from _calls(text, form, find_calls)
    elif form and (yield from text.starts_with("{")):
        yield from _calls(text, form, find_calls)
    else:
        yield from text.pass_on("content")


def _calls(text: Splitter, form: CallForm, find_calls: FindCalls) -> Waiting[None]:
    """A closing mark may lie inside an argument. What never becomes a call stays content."""
    written = ""
    while True:
        more, found = yield from text.take(form.closing)
        body, malformed = written + more, ""
        if not (calls := find_calls(body)) and written and form.opening in more:
            malformed, _, body = (form.opening + body).rpartition(form.opening)
            calls = find_calls(body)
        if calls:
            text.emit("content", malformed.rstrip())
            text.emit_calls(calls)
            return (yield from text.skip(r"\s+"))
        written += more + found
        if not found:
            return text.emit("content", form.opening + written)


def harmony(text: Splitter, find_calls: FindCalls) -> Waiting[None]:
    """gpt-oss writes several messages, each behind a header with its channel and recipient."""
    while True:
        header, found = yield from text.take("<|message|>")
        if not found:
            is_header = re.search(r"<\|channel\|>|^assistant|^ to\b", header)
            return text.emit("content", "" if is_header else header)
        if recipient := re.search(r"to=functions\.([\w.-]+)", header):
            body, _ = yield from text.take("<|end|>")
            calls = find_calls(f'{{"name": "{recipient[1]}", "arguments": {body}}}')
            text.emit_calls(calls)
            text.emit("content", "" if calls else body)
        else:
            yield from text.pass_on("reasoning" if "analysis" in header else "content", "<|end|>")
