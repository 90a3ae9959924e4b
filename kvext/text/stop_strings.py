"""Ends streamed text at the first stop string, which may span any number of pieces."""

import re
from collections.abc import Iterable, Mapping, Sequence

from kvext.checks import checked_items, checked_text
from kvext.errors import InputError
from kvext.record import Record

# Decoded text never holds a lone surrogate, so surrogates can stand for special tokens in it.
_SURROGATES = range(0xD800, 0xE000)
_PLACEHOLDER = re.compile("[\ud800-\udfff]")


def checked_stop(stop: str | Iterable[str] | None) -> list[str]:
    if stop is None:
        return []
    strings = []
    given = [stop] if isinstance(stop, str) else stop
    for string in checked_items("stop", given, "a string or a list of strings"):
        if not checked_text("each stop string", string):
            raise InputError("stop holds an empty string, which would match at once")
        strings.append(string)
    return strings


class StopStrings(Record):
    """Watches a text for stop strings, and holds back whatever might be the start of one.

    A special token has no text, but a stop string that spells one matches it.
    """

    def __init__(self, strings: Sequence[str], special: Mapping[str, int] = {}) -> None:
        names = [name for name in special if any(name in string for string in strings)]
        names.sort(key=len, reverse=True)
        placeholders = dict(zip(names, map(chr, _SURROGATES), strict=False))
        self._placeholders = {special[name]: each for name, each in placeholders.items()}
        # A stop string has two patterns: itself, and a copy with placeholders for special tokens.
        self._indices: dict[str, int] = {}  # for each pattern, the index of its stop string
        for index, string in enumerate(strings):
            self._indices.setdefault(string, index)
            for name, placeholder in placeholders.items():
                string = string.replace(name, placeholder)
            self._indices.setdefault(string, index)
        self._held = ""
        self._strings = strings
        self.index: int | None = None  # the index of the stop string that was found

    @property
    def found(self) -> bool:
        return self.index is not None

    @property
    def string(self) -> str | None:
        """The stop string that was found."""
        return None if self.index is None else self._strings[self.index]

    def without_placeholders(self, text: str) -> str:
        return _PLACEHOLDER.sub("", text) if self._placeholders else text

    def placeholder(self, token: int) -> str:
        """Return the placeholder of a special token that a stop string spells, or else ""."""
        return self._placeholders.get(token, "")

    def add(self, piece: str, is_last: bool = False) -> str:
        """Return the text that can no longer be part of a stop string."""
        if not self._indices:
            return piece
        text = self._held + piece
        matches = [(text.find(each), i) for each, i in self._indices.items() if each in text]
        if matches:
            end, self.index = min(matches)
            self._held = ""
        else:
            end = len(text) if is_last else self._first_possible_start(text)
            self._held = text[end:]
        return self.without_placeholders(text[:end])

    def _first_possible_start(self, text: str) -> int:
        for start in range(len(text)):
            if any(pattern.startswith(text[start:]) for pattern in self._indices):
                return start
        return len(text)
