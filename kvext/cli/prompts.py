"""From what a user wrote to token ids."""

import re
import secrets
from typing import Any

from kvext.errors import InputError, checked_text
from kvext.tokenizer import Tokenizer

Message = dict[str, Any]


def encode_prompt(tokenizer: Tokenizer, text: str, system: list[Message], raw: bool) -> list[int]:
    """As a user's message or, if `raw`, as text to continue."""
    if not checked_text("the prompt", text):
        raise InputError("the prompt is empty")
    if raw:
        return tokenizer._codec.encode(text, add_special=True)
    return encode_chat(tokenizer, [*system, {"role": "user", "content": text}])


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """A special token spelt out in a message stays text, so it cannot end a turn or forge one."""
    codec = tokenizer._codec
    special = re.compile("|".join(map(re.escape, sorted(codec.special, key=len, reverse=True))))
    if not codec.special or not any(special.search(message["content"]) for message in messages):
        return list(tokenizer.encode(tokenizer.apply_chat_template(messages)).tolist())

    mark = secrets.token_hex(16)  # breaks up the spelling while the template's own are found

    def hidden(text: str) -> str:
        return special.sub(lambda match: mark.join(match[0]), text)

    prompt = tokenizer.apply_chat_template(
        [m | {"content": hidden(m["content"])} for m in messages]
    )
    ids = []
    for index, part in enumerate(
        re.split(f"({special.pattern})", checked_text("a message", prompt))
    ):
        ids += (
            [codec.special[part]] if index % 2 else codec.encode_literally(part.replace(mark, ""))
        )
    return ids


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
