"""Ends streamed text at the first stop string, which may span any number of pieces."""

from collections.abc import Iterable

from kvext.errors import InputError, checked_items, checked_type


class StopStrings:
    def __init__(self, stop: str | Iterable[str]) -> None:
        many = [stop] if isinstance(stop, str) else stop
        self.strings: list[str] = []
        for string in checked_items("stop", many, "a string or a list of strings"):
            checked_type("each stop string", string, str, "a string")
            if not string:
                raise InputError("stop holds an empty string, which would match at once")
            self.strings.append(string)
        self._held = ""
        self.found = False

    def add(self, piece: str, is_last: bool = False) -> str:
        """The text that can no longer be part of a stop string."""
        text = self._held + piece
        if starts := [start for stop in self.strings if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        end = len(text)
        if not is_last:
            is_open = (i for i in range(end) if any(s.startswith(text[i:]) for s in self.strings))
            end = next(is_open, end)
        self._held = text[end:]
        return text[:end]
