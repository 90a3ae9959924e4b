"""Typed reading of JSON settings."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kvext.checks import checked_float, checked_int
from kvext.errors import InputError
from kvext.text_files import read_text

T = TypeVar("T")

# This is far above any real model's sizes, and low enough that none can overflow in the kernels.
LARGEST_SIZE = 1 << 24


class Settings:
    """Holds a JSON object, and checks each value as it is read. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Return a copy with defaults for the missing keys. A key that is null gets no default."""
        return Settings(defaults | dict.fromkeys(self.nulls) | self.values, self.origin)

    def with_values(self, **values: Any) -> "Settings":
        """Return a copy in which those keys have those values."""
        return Settings(dict.fromkeys(self.nulls) | self.values | values, self.origin)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")

    def read(self, key: str, default: T | None, check: Callable[[Any], T]) -> T:
        """Return the key's value after `check`. If `default` is None, the key is required."""
        if key not in self.values:
            if default is None:
                raise self.error(f"{key} is missing")
            return default
        try:
            return check(self.values[key])
        except (TypeError, InputError) as error:
            raise self.error(str(error)) from None

    def size(
        self, key: str, default: int | None = None, low: int = 1, high: int = LARGEST_SIZE
    ) -> int:
        def check(value: Any) -> int:
            is_whole = isinstance(value, float) and value.is_integer()
            return checked_int(key, int(value) if is_whole else value, low, high)

        return self.read(key, default, check)

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        return self.read(key, default, lambda value: checked_float(key, value, low))

    def items(self, key: str, length: int | None = None) -> "Settings":
        """Return a list's entries as settings, under the keys `key[0]`, `key[1]` and so on."""
        values = self._typed(key, None, list, "a list")
        if length not in (None, len(values)):
            raise self.error(f"{key} has {len(values)} entries, but must have {length}")
        items = Settings({f"{key}[{i}]": value for i, value in enumerate(values)}, self.origin)
        if items.nulls:
            raise self.error(f"{min(items.nulls)} is null")
        return items

    def numbers(self, key: str, length: int) -> list[float]:
        items = self.items(key, length)
        return [items.number(index) for index in items.values]

    def ids(self, key: str) -> list[int]:
        """Read a token id or a list of them. Some configs write a negative id for none."""

        def check(value: Any) -> list[int]:
            ids = value if isinstance(value, list) else [value]
            return [token for token in ids if checked_int(key, token, low=-1) >= 0]

        return self.read(key, [], check)

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "a string")

    def choice(self, key: str, default: str | None, known: Mapping[str, T]) -> T:
        name = self.text(key, default)
        if name not in known:
            raise self.error(f"{key} is {name!r}, but kvext implements only {', '.join(known)}")
        return known[name]

    def section(self, key: str) -> "Settings":
        empty: dict[str, Any] = {}
        return Settings(self._typed(key, empty, dict, "an object"), f"{self.origin}, {key}")

    def sections(self) -> list["Settings"]:
        return list(map(self.section, self.values))

    def _typed(self, key: str, default: T | None, kind: type[T], described: str) -> T:
        def check(value: Any) -> T:
            if not isinstance(value, kind):
                raise TypeError(f"{key} is {value!r:.40}, but must be {described}")
            return value

        return self.read(key, default, check)


def parse_object(text: str | bytes, described: str) -> dict[str, Any]:
    """Parse JSON that must hold an object. `described` names the text in an error."""
    if isinstance(text, bytes):
        text = read_text(text, described)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{described} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{described} must hold a JSON object, not a {type(value).__name__}")
    return value
