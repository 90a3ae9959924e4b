"""Builds a chat's messages from APIs that list reasoning, text and calls as separate blocks."""

from typing import Any

from kvext.text.messages import Message


class Turns:
    """Collects blocks into messages. All that the assistant did in a row becomes one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._extend_reply("content", text)
        else:
            self.messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        self._extend_reply("reasoning_content", text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._reply().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _reply(self) -> Message:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _extend_reply(self, key: str, text: str) -> None:
        reply = self._reply()
        if text:
            reply[key] = f"{reply[key]}\n{text}" if reply.get(key) else text
