"""Builds a chat's messages from APIs that list reasoning, text and calls as separate blocks."""

from typing import Any

from kvext.errors import InputError
from kvext.text.messages import Message

Part = dict[str, Any]  # as in OpenAI's chat completions


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str) -> Part:
    """Return an image as an `image_url` part, which unlike an `image` part cannot name a path."""
    return {"type": "image_url", "image_url": {"url": url}}


class Turns:
    """Collects blocks into messages. All that the assistant did in a row becomes one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add_content(self, role: str, parts: list[Part]) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": parts})
        elif all("text" in part for part in parts):
            self._extend_reply("content", "\n".join(part["text"] for part in parts))
        else:
            raise InputError("only a user's or a tool's message can hold an image")

    def add_reasoning(self, text: str) -> None:
        self._extend_reply("reasoning_content", text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._reply().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _reply(self) -> Message:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _extend_reply(self, key: str, text: str) -> None:
        reply = self._reply()
        if text:
            reply[key] = f"{reply[key]}\n{text}" if reply.get(key) else text
