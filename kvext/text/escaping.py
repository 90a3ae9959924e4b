"""Keeps a special token that a user has spelt out from being encoded as that token."""

import re
import secrets
from typing import Any

from kvext.checks import checked_text
from kvext.text.codec import Codec


class SpecialTokenEscaper:
    """Tells the special tokens that a template writes from those spelt out in its input.

    `escape` breaks up each spelling in the input with a random separator. After rendering, every
    spelling that is whole must be the template's own. `encode` turns those into special tokens,
    takes the separator out of the rest, and encodes that as ordinary text.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._separator = secrets.token_hex(16)
        longest_first = sorted(codec.special, key=len, reverse=True)
        any_spelling = "|".join(map(re.escape, longest_first)) or "(?!)"  # that never matches
        self._spelling = re.compile(f"({any_spelling})")

    def escape(self, value: Any) -> Any:
        """Return a copy of JSON-like data, with the spellings in all of its strings broken up."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            return self._spelling.sub(lambda match: self._separator.join(match[0]), value)
        return value

    def encode(self, text: str) -> list[int]:
        """Encode a text that was rendered from escaped data."""
        checked_text("a message", text)
        if self._separator not in text:
            return self._codec.encode(text)
        ids = []
        # The pattern has a group, so the split gives ordinary text and spellings alternately.
        for index, part in enumerate(self._spelling.split(text)):
            if index % 2:
                ids.append(self._codec.special[part])
            else:
                ids += self._codec.encode_literally(part.replace(self._separator, ""))
        return ids
