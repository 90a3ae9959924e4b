"""Finds out what a chat template does with a message, by rendering small conversations.

Templates drop what they do not expect, without an error, and their source does not reliably say
what that is. So each probe puts a sentinel in a message, and looks for it in the prompt.
"""

import json
import re
from typing import Any

from kvext.errors import InputError
from kvext.text.chat_template import ChatTemplate
from kvext.text.messages import Message

# These are digits, so that they survive a template that changes the case of a text.
_SENTINELS = [f"73914682{index}50" for index in range(5)]
_QUESTION = "7391468299"
_CALL_IDS = "call00001", "call00002"  # Mistral's templates insist on nine characters.
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "A text."}},
    "required": ["text"],
}
_FUNCTION = {"name": "probe_7391468298", "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_HEADER_LENGTH = 8  # this many characters before a role's name are enough to recognise its header


def _message(role: str, content: str = "a") -> Message:
    return {"role": role, "content": content}


_USER = _message("user", _QUESTION)
_ASSISTANT = _message("assistant")


def needs_parts(template: ChatTemplate) -> bool:
    """Return whether the template drops or refuses content that is a string, but shows a list.

    The templates of models that take images are often written for lists alone.
    """

    def shows(content: Any) -> bool:
        try:
            return _QUESTION in template.render([_USER | {"content": content}])
        except InputError:
            return False

    return not shows(_QUESTION) and shows([{"type": "text", "text": _QUESTION}])


class Probes:
    """Answers questions about one template. Each answer costs a few renderings."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Most templates take a call's arguments as a dict, but a few need JSON text.
        self.takes_arguments_as_text = False
        if not self.rendered_call():
            self.takes_arguments_as_text = True
            self.takes_arguments_as_text = bool(self.rendered_call())

    def plain_conversation(self) -> tuple[str, str]:
        """Return the prompt of a chat without tools, before and after its first question."""
        messages = [_USER, _ASSISTANT, _message("user")]
        text = self._render([_message("system"), *messages]) or self._render(messages)
        before, _, after = text.partition(_QUESTION)
        return before, after

    def writes_image_tag(self, tag: str) -> bool:
        """Return whether the template writes that tag for an image part, and keeps the text."""
        parts = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        text = self._render([_USER | {"content": parts}])
        return text.count(tag) == 1 and _QUESTION in text

    def shows_tools(self) -> bool:
        """Return whether the template puts the definitions of tools in the prompt."""
        return str(_FUNCTION["name"]) in self._render([_USER], _TOOLS)

    def rendered_call(self, content: str = "") -> str:
        """Return the turns of a call and its result, or "" if the template drops the call."""
        messages = [_USER, self._calls(1) | {"content": content}, _result(0)]
        text = self._render(messages, _TOOLS).partition(_QUESTION)[2]
        return text if _SENTINELS[0] in text else ""

    def shows_parallel_calls(self) -> bool:
        messages = [_USER, self._calls(2), _result(0), _result(1)]
        return _SENTINELS[1] in self._render(messages, _TOOLS)

    def shows_result(self, follows_call: bool) -> bool:
        messages = [_USER, self._calls(1) if follows_call else _ASSISTANT, _result(0)]
        return _result(0)["content"] in self._render(messages, _TOOLS)

    def shows_system_messages(
        self, has_first: bool, n_later: int, last_role: str, has_tools: bool
    ) -> bool:
        """Return whether a system message at the start, and up to two later ones, are all shown."""
        systems = [_message("system", sentinel) for sentinel in _SENTINELS[2:]]
        messages = [systems[0]] if has_first else []
        for later in systems[1 : 1 + n_later]:
            messages += [_USER, _ASSISTANT, later]
        endings = {"assistant": [_ASSISTANT], "tool": [self._calls(1), _result(0)]}
        messages += [_USER, *endings.get(last_role, [])]

        tools = _TOOLS if has_tools else None
        text = self._render(messages, tools)
        if not text:  # If it also fails without them, the system messages are not the cause.
            return not self._render([each for each in messages if each not in systems], tools)
        return all(each["content"] in text for each in messages if each in systems)

    def shows_system_before(self, messages: list[Message]) -> bool:
        """Return whether the template shows a system message that comes before these messages.

        Also return True if the template refuses them, so that the caller gets its own error.
        """
        text = self._render([_message("system", _SENTINELS[2]), *messages])
        return not text or _SENTINELS[2] in text

    def knows_role(self, message: Message) -> bool:
        """Return whether the template has a use for the message's role.

        Many templates print any role that they are given. That counts only if the template also
        writes the same header itself, as Gemma's does for "model".
        """
        role = message["role"]
        if not role or role not in self._template.source:
            return False
        content, made_up = _SENTINELS[3:]
        message = {"tool_call_id": _CALL_IDS[0]} | message | {"content": content}
        for before in [], [_USER], [_USER, _ASSISTANT], [_USER, self._calls(1)]:
            text = self._render([*before, message])
            if content not in text:
                continue
            for_any_role = self._render([*before, message | {"role": made_up}])
            if text.lower() != for_any_role.replace(made_up, role).lower():
                return True
            start, is_printed, _ = for_any_role.partition(made_up)
            header = re.escape(start[-_HEADER_LENGTH:] + role) + r"(?!\w)"
            if is_printed and start and re.search(header, self._template.source):
                return True
        return False

    def _calls(self, n_calls: int) -> Message:
        calls = []
        for call_id, sentinel in zip(_CALL_IDS[:n_calls], _SENTINELS, strict=False):
            arguments = {"text": sentinel}
            function = {
                "name": _FUNCTION["name"],
                "arguments": json.dumps(arguments) if self.takes_arguments_as_text else arguments,
            }
            calls.append({"id": call_id, "type": "function", "function": function})
        return _message("assistant", "") | {"tool_calls": calls}

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """Return the prompt, or "" if the template raises."""
        try:
            return self._template.render(messages, tools)
        except InputError:
            return ""


def _result(index: int) -> Message:
    return _message("tool", f"739146829{index}") | {"tool_call_id": _CALL_IDS[index]}
