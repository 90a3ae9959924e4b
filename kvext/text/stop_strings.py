"""Ends streamed text at the first stop string, which may span any number of pieces."""

import re
from collections.abc import Iterable, Mapping

from kvext.checks import checked_items, checked_text
from kvext.errors import InputError

# Decoded text never holds a lone surrogate, so those can stand for special tokens in it.
_FIRST_MARK, _N_MARKS = 0xD800, 0x800
_MARKS = re.compile("[\ud800-\udfff]")


def checked_stop(stop: str | Iterable[str] | None) -> list[str]:
    many = () if stop is None else [stop] if isinstance(stop, str) else stop
    strings = []
    for string in checked_items("stop", many, "a string or a list of strings"):
        if not checked_text("each stop string", string):
            raise InputError("stop holds an empty string, which would match at once")
        strings.append(string)
    return strings


class StopStrings:
    """A special token has no text, but a stop string that spells one matches it."""

    def __init__(self, strings: Iterable[str], special: Mapping[str, int] = {}) -> None:
        self._forms = {string: index for index, string in reversed(list(enumerate(strings)))}
        self._marks: dict[int, str] = {}
        spelt = [name for name in special if any(name in string for string in self._forms)]
        for string, index in list(self._forms.items()):
            for number, name in enumerate(sorted(spelt, key=len, reverse=True)[:_N_MARKS]):
                self._marks[special[name]] = chr(_FIRST_MARK + number)
                string = string.replace(name, chr(_FIRST_MARK + number))
            self._forms[string] = index
        self._held = ""
        self.index: int | None = None  # of the string that was found

    @property
    def found(self) -> bool:
        return self.index is not None

    def mark_of(self, token: int) -> str:
        """What to add to a piece for that token."""
        return self._marks.get(token, "")

    def add(self, piece: str, is_last: bool = False) -> str:
        """The text that can no longer be part of a stop string."""
        if not self._forms:
            return piece
        text = self._held + piece
        if matches := [
            (at, index) for s, index in self._forms.items() if (at := text.find(s)) >= 0
        ]:
            (end, self.index), self._held = min(matches), ""
            return _MARKS.sub("", text[:end])
        end = len(text)
        if not is_last:
            is_open = (i for i in range(end) if any(s.startswith(text[i:]) for s in self._forms))
            end = next(is_open, end)
        self._held = text[end:]
        return _MARKS.sub("", text[:end])
