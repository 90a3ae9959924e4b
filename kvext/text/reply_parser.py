"""Splits a chat's reply into reasoning, content and tool calls, as its text arrives."""

import contextlib
import json
import secrets
from dataclasses import dataclass
from typing import Any

from kvext.text.reply_readers import Reader
from kvext.text.reply_scanner import Kind, Part, Scanner


@dataclass(frozen=True)
class ToolCall:
    """Holds one call that a reply makes."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """Return the call as OpenAI's messages hold it, with its arguments as JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ReplyParser:
    """Parses one reply. The outcome is the same however its text is cut into pieces."""

    def __init__(self, reader: Reader, parallel_tool_calls: bool = True) -> None:
        self._scanner = Scanner()
        self._reading = reader(self._scanner)
        self._keeps_later_calls = parallel_tool_calls
        self._n_calls = 0

    def add(self, text: str, is_last: bool) -> list[Part]:
        """Take the next piece of the reply, and return the parts that are now certain.

        Text that may turn out to be a tag or a call is held back, at most until the last piece.
        """
        self._scanner.feed(text, is_last)
        next(self._reading, None)
        parts = []
        for part in self._scanner.pop_parts():
            if part.kind == "call":
                self._n_calls += 1
                part = part._replace(call_id=_new_call_id())
            is_in_later_call = part.kind in ("call", "arguments") and self._n_calls > 1
            if self._keeps_later_calls or not is_in_later_call:
                parts.append(part)
        return parts


@dataclass(frozen=True)
class ParsedReply:
    """Joins the parts of a reply, as far as it has come."""

    parts: list[Part]

    @property
    def content(self) -> str:
        return self._joined("content")

    @property
    def reasoning(self) -> str:
        return self._joined("reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are whole. A limit on the reply's length may have cut the last short."""
        arguments: dict[Part, str] = {}
        for part in self.parts:
            if part.kind == "call":
                call = part
                arguments[call] = ""
            elif part.kind == "arguments":
                arguments[call] += part.text
        calls = []
        for call, text in arguments.items():
            with contextlib.suppress(ValueError):
                calls.append(ToolCall(call.call_id, call.text, json.loads(text)))
        return calls

    def _joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


def _new_call_id() -> str:
    """Return nine random letters and digits, since Mistral's templates refuse any other id."""
    return secrets.token_hex(5)[:9]
