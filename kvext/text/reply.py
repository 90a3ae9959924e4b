"""A reply as it grows: its tokens, its text, and whether a stop string or a limit has ended it."""

from collections.abc import Collection, Sequence
from functools import partial

from kvext.text.codec import Codec
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream


class Reply:
    def __init__(
        self,
        codec: Codec | None,
        prompt: Sequence[int],
        max_new_tokens: int,
        stop: Sequence[str],
        spelt: Collection[str] = (),
    ) -> None:
        """Without a codec there is no text. Of special tokens, only the `spelt` have any."""
        self.tokens: list[int] = []
        self.stops = StopStrings(stop, codec.special if codec else {})
        self._spellings = {codec.special[name]: name for name in spelt} if codec else {}
        self._limit = max_new_tokens
        self._text = codec and TextStream(partial(codec.decode, skip_special=True), prompt[-16:])

    @property
    def stop_reason(self) -> str | None:
        return "stop" if self.stops.found else "length" if len(self.tokens) >= self._limit else None

    def add(self, token: int) -> str:
        """Returns the text that can no longer be part of a stop string or of a character."""
        self.tokens.append(token)
        if not self._text:
            return ""
        mark = self._spellings.get(token) or self.stops.mark_of(token)
        return self.stops.add(self._text.add(token) + mark)

    def rest(self, may_go_on: bool = False) -> str:
        """The text that was held back. If another reply may go on from this one, an unfinished
        character is left for that to complete."""
        if not self._text or self.stops.found:
            return ""
        return self.stops.add("" if may_go_on else self._text.flush(), is_last=True)
