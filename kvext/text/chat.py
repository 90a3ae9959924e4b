"""A checkpoint's chat templates, and messages as token ids."""

import contextlib
import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any

from kvext.checks import checked_text
from kvext.errors import InputError
from kvext.text import chat_template, tool_prompts
from kvext.text.codec import Codec

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat:
    def __init__(
        self, codec: Codec, templates: dict[str, str], named_tokens: dict[str, Any]
    ) -> None:
        """Most models have only a "default" template; some add a "tool_use". `named_tokens` has
        such variables as `bos_token`."""
        self._codec, self.templates, self.named_tokens = codec, templates, named_tokens

    def template(self, has_tools: bool = False) -> str:
        found = (has_tools and self.templates.get("tool_use")) or self.templates.get("default")
        if not found:
            raise InputError("this model has no default chat template")
        return found

    def encode(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] = {},
        lead: str = "",
    ) -> list[int]:
        """A special token spelt out in a message or a tool stays text, so it cannot end or forge a
        turn. With a list of `tools`, even an empty one, calls and results are fitted to the
        template. The reply is to go on from `lead`."""
        codec, mark = self._codec, secrets.token_hex(16)
        messages, tools = self._hidden([messages, tools], mark)
        template = self.template(bool(tools))
        if tools is not None:
            messages = tool_prompts.fitted(template, messages, tools, self._shows_tools)
        prompt = self._rendered(template, messages, tools, variables) + lead
        if mark not in checked_text("a message", prompt):
            return codec.encode(prompt)
        ids = []
        for index, part in enumerate(self._special.split(prompt)):
            ids += (
                [codec.special[part]]
                if index % 2
                else codec.encode_literally(part.replace(mark, ""))
            )
        return ids

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        spellings = sorted(self._codec.special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def _hidden(self, value: Any, mark: str) -> Any:
        """The mark breaks up each spelling, until the template's own have been found."""
        if isinstance(value, dict):
            return dict(self._hidden([list(pair) for pair in value.items()], mark))
        if isinstance(value, list):
            return [self._hidden(item, mark) for item in value]
        if isinstance(value, str):
            return self._special.sub(lambda match: mark.join(match[0]), value)
        return value

    @functools.cached_property
    def _shows_tools(self) -> bool:
        name, parameters = secrets.token_hex(8), {"type": "object", "properties": {}}
        function = {"name": name, "description": "", "parameters": parameters}
        tools, asked = (
            [{"type": "function", "function": function}],
            {"role": "user", "content": "a"},
        )
        with contextlib.suppress(InputError):
            return name in self._rendered(self.template(True), [asked], tools, {})
        return False

    @functools.cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message in the middle of a conversation reaches the prompt."""
        roles, mark = ("user", "assistant", "system", "user"), secrets.token_hex(8)
        messages = [{"role": role, "content": mark if role == "system" else "a"} for role in roles]
        with contextlib.suppress(InputError):
            return mark in self._rendered(self.template(), messages, None, {})
        return False

    def _rendered(
        self, template: str, messages: list[Message], tools: Any, variables: Mapping[str, Any]
    ) -> str:
        ours = {
            "messages": messages,
            "tools": tools or chat_template.NO_TOOLS,
            "add_generation_prompt": True,
        }
        return chat_template.render(template, {**variables, **self.named_tokens, **ours})


def checked_messages(messages: Any) -> list[Message]:
    """A usual role counts however it is capitalised. Any other is the template's own affair."""

    def is_message(item: Any) -> bool:
        keys = "role", "content"
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in keys)

    if not (isinstance(messages, list) and all(map(is_message, messages))):
        raise InputError(
            f"messages is {messages!r:.60}, but must be a list of objects, "
            f"each with a role and a content that are strings"
        )
    return [
        message | {"role": role} if (role := message["role"].strip().lower()) in _ROLES else message
        for message in messages
    ]
