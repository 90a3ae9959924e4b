"""Keeps a control token that a user has spelt out from being encoded as that token."""

import functools
import itertools
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from kvext.checks import checked_text
from kvext.text.codec import Codec
from kvext.text.messages import Message

T = TypeVar("T")
# No ordinary text holds this. It need not be secret, because it can only break a spelling up.
# It is digits, so that it survives whatever a template does to quote a text or to change its case.
_SEPARATOR = "58203947161094738265"


class ControlTokenEscaper:
    """Tells the control tokens that a template writes from those spelt out in its input.

    Escaping breaks up each spelling in the input with a separator. After rendering, every spelling
    that is whole must be the template's own. The codec finds those first, and only then takes the
    separator out, so the rest of the prompt has the ids that it would have had anyway.
    """

    def __init__(
        self, codec: Codec, turn_tokens: Collection[str], markup_tokens: Collection[str]
    ) -> None:
        """Take the spellings that no message may hold, and the larger set that a user's may not."""
        self._codec = codec
        self._markup_tokens = markup_tokens
        self._turn_start = _first_characters(turn_tokens)
        self._markup_start = _first_characters(markup_tokens)

    def escape_messages(self, messages: list[Message]) -> list[Message]:
        """Return copies of the messages, with the spellings in all of their strings broken up.

        The model's replies hold tags such as `<think>` as tokens, and a system prompt may teach it
        to use them. So those two roles keep every token that cannot start or end a turn.
        """
        escaped = []
        for message in messages:
            is_trusted = message["role"] in ("system", "assistant")
            escaped.append(
                _escaped(message, self._turn_start if is_trusted else self._markup_start)
            )
        return escaped

    def escape(self, value: T) -> T:
        """Return a copy of tools or of a template's variables, escaped as a user's message is."""
        escaped: T = _escaped(value, self._markup_start)
        return escaped

    def encode(self, text: str) -> list[int]:
        """Encode a text that was rendered from escaped data."""
        checked_text("a message", text)
        return self._encode_escaped(text) if _SEPARATOR in text else self._codec.encode(text)

    @functools.cached_property
    def _encode_escaped(self) -> Callable[[str], list[int]]:
        return self._codec.encoder_without(_SEPARATOR, self._markup_tokens)


def _first_characters(spellings: Collection[str]) -> re.Pattern[str]:
    """Return a pattern for the first character of any spelling, so that overlaps are all found."""
    alternatives = []
    for first, group in itertools.groupby(sorted(spellings), key=lambda spelling: spelling[0]):
        rests = "|".join(re.escape(spelling[1:]) for spelling in group)
        alternatives.append(f"{re.escape(first)}(?={rests})")
    return re.compile("|".join(alternatives) or "(?!)")  # the latter never matches


def _escaped(value: Any, start: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        # If the text spells the separator itself, one inside that keeps it from being taken out.
        value = value.replace(_SEPARATOR, _SEPARATOR[0] + _SEPARATOR + _SEPARATOR[1:])
        return start.sub(lambda match: match[0] + _SEPARATOR, value)
    if isinstance(value, dict):
        return {_escaped(key, start): _escaped(item, start) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, start) for item in value]
    return value
