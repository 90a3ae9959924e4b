"""A checkpoint's chat templates, and messages as token ids."""

import re
import secrets
from typing import Any

from kvext.checks import checked_text
from kvext.errors import InputError
from kvext.text import chat_template
from kvext.text.codec import Codec

Message = dict[str, Any]


class Chat:
    def __init__(
        self, codec: Codec, templates: dict[str, str], named_tokens: dict[str, Any]
    ) -> None:
        """Most models have only a "default" template; some add a "tool_use". `named_tokens` has
        such variables as `bos_token`."""
        self._codec, self.templates, self.named_tokens = codec, templates, named_tokens

    def encode(self, messages: list[Message]) -> list[int]:
        """A special token spelt out in a message stays text, so it cannot end or forge a turn."""
        codec = self._codec
        special = re.compile("|".join(map(re.escape, sorted(codec.special, key=len, reverse=True))))
        if not codec.special or not any(special.search(message["content"]) for message in messages):
            return codec.encode(checked_text("text", self._rendered(messages)))

        mark = secrets.token_hex(16)  # breaks up the spelling while the template's own are found

        def hidden(text: str) -> str:
            return special.sub(lambda match: mark.join(match[0]), text)

        prompt = self._rendered([m | {"content": hidden(m["content"])} for m in messages])
        ids = []
        for index, part in enumerate(
            re.split(f"({special.pattern})", checked_text("a message", prompt))
        ):
            ids += (
                [codec.special[part]]
                if index % 2
                else codec.encode_literally(part.replace(mark, ""))
            )
        return ids

    def _rendered(self, messages: list[Message]) -> str:
        if not (template := self.templates.get("default")):
            raise InputError("this model has no default chat template")
        variables = {
            "messages": messages,
            "tools": chat_template.NO_TOOLS,
            "add_generation_prompt": True,
        }
        return chat_template.render(template, self.named_tokens | variables)


def checked_messages(messages: Any) -> list[Message]:
    def is_message(item: Any) -> bool:
        keys = "role", "content"
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in keys)

    if not (isinstance(messages, list) and all(map(is_message, messages))):
        raise InputError(
            f"messages is {messages!r:.60}, but must be a list of objects, "
            f"each with a role and a content that are strings"
        )
    return messages
