"""Scans a reply's text for tags while the text is still arriving."""

import json
from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

from kvext.text.call_syntax import Call

T = TypeVar("T")
# A coroutine that yields whenever it needs more text, and in the end returns a T.
Waiting = Generator[None, None, T]
Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A piece of a parsed reply.

    A "call" starts a tool call, and its text is the tool's name. The "arguments" parts that follow
    it join to the JSON text of that call's arguments.
    """

    kind: Kind
    text: str
    call_id: str = ""  # only a "call" has one


class Scanner:
    """Holds the text that has arrived but is not yet parsed, and the parts found since last asked.

    The methods that return `Waiting` are called with `yield from`. They wait until enough text has
    arrived to decide, so the outcome does not depend on how the text was cut into pieces.
    """

    def __init__(self) -> None:
        self._text = ""
        self._has_ended = False
        self._parts: list[Part] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text += text
        self._has_ended = is_last

    def pop_parts(self) -> list[Part]:
        parts = self._parts
        self._parts = []
        return parts

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def emit_calls(self, calls: list[Call]) -> None:
        for call in calls:
            self.emit("call", call.name)
            self.emit("arguments", json.dumps(call.arguments, ensure_ascii=False))

    def starts_with(self, tag: str) -> Waiting[bool]:
        """Return whether the tag comes next, after any whitespace. Consume nothing."""
        while True:
            text = self._text.lstrip()
            may_become_tag = len(text) < len(tag) and tag.startswith(text)
            if self._has_ended or not may_become_tag:
                return text.startswith(tag)
            yield

    def skip_whitespace(self) -> Waiting[None]:
        yield from self._wait_for_non_whitespace()
        self._text = self._text.lstrip()

    def skip_one_space(self) -> Waiting[None]:
        yield from self._wait_for_non_whitespace()
        self._text = self._text.removeprefix(" ")

    def take_until(self, *tags: str) -> Waiting[tuple[str, str]]:
        """Consume the text up to and including the first of the tags, or all if none ever comes.

        Return the text before the tag, and the tag, which is "" if none came. An empty tag never
        comes. No tag may stand inside another.
        """
        while not (self._first_of(tags) or self._has_ended):
            yield
        if tag := self._first_of(tags):
            before, _, self._text = self._text.partition(tag)
            return before, tag
        rest = self._text
        self._text = ""
        return rest, ""

    def emit_until(self, kind: Kind, *tags: str) -> Waiting[tuple[str, str]]:
        """Emit the text as it arrives, up to the first of the tags, or all if none ever comes.

        The whitespace before the tag is not emitted. Return that whitespace, and the tag or "".
        """
        while not (self._first_of(tags) or self._has_ended):
            candidates = (_without_possible_tag(self._text, tag) for tag in tags)
            ready = min(candidates, key=len, default=self._text)
            self.emit(kind, ready)
            self._text = self._text[len(ready) :]
            yield
        before, tag = yield from self.take_until(*tags)
        ready = before.rstrip() if tag else before
        self.emit(kind, ready)
        return before[len(ready) :], tag

    def emit_json_object(self, kind: Kind) -> Waiting[None]:
        """Emit the JSON object that comes next as it arrives, and nothing after its end."""
        depth = 0
        is_in_string = is_escaped = False
        while True:
            for length, character in enumerate(self._text, 1):
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    is_in_string = not is_in_string
                elif is_in_string:
                    is_escaped = character == "\\"
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if not depth:
                        self.emit(kind, self._text[:length])
                        return
            self.emit(kind, self._text)
            self._text = ""
            yield

    def _first_of(self, tags: tuple[str, ...]) -> str:
        found = [tag for tag in tags if tag and tag in self._text]
        return min(found, key=self._text.index, default="")

    def _wait_for_non_whitespace(self) -> Waiting[None]:
        while not (self._text.strip() or self._has_ended):
            yield


def _without_possible_tag(text: str, tag: str) -> str:
    """Return the text without any ending that could become whitespace followed by the tag."""
    if not tag:
        return text
    for length in range(len(tag) - 1, 0, -1):
        if text.endswith(tag[:length]):
            return text[:-length].rstrip()
    return text.rstrip()
