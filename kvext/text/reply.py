"""Tracks a growing reply: its tokens, its text, and whether a stop string or a limit ended it."""

from collections.abc import Collection, Sequence
from functools import partial

from kvext.record import Record, UndoLog
from kvext.text.codec import Codec
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream

_CONTEXT_TOKENS = 16  # the text of a reply's first tokens may depend on this many before them


class Reply(Record):
    """Collects generated tokens, decodes them, and says when they end the reply."""

    growing = "tokens", "_pieces"

    def __init__(
        self,
        codec: Codec | None,
        prompt: Sequence[int],
        max_new_tokens: int,
        stop: Sequence[str],
        visible_special_tokens: Collection[str] = (),
    ) -> None:
        """Start a reply to the prompt. Without a codec it has tokens, but no text."""
        self.tokens: list[int] = []
        self.stops = StopStrings(stop, codec.special if codec else {})
        self._max_new_tokens = max_new_tokens
        self._pieces: list[str] = []  # the text that has not been taken yet
        self._stream = None
        if codec:
            decode = partial(codec.decode, skip_special=True)
            self._stream = TextStream(decode, prompt[-_CONTEXT_TOKENS:])
            self._spellings = {codec.special[name]: name for name in visible_special_tokens}

    @property
    def stop_reason(self) -> str | None:
        if self.stops.found:
            return "stop"
        return "length" if len(self.tokens) >= self._max_new_tokens else None

    def log_undo(self, log: UndoLog) -> None:
        super().log_undo(log)
        if self._stream:
            self._stream.log_undo(log)
            self.stops.log_undo(log)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self._stream:
            special = self._spellings.get(token) or self.stops.placeholder(token)
            self._pieces.append(self.stops.add(self._stream.add(token) + special))

    def finish(self, may_go_on: bool = False) -> None:
        """Release the text that was held back.

        If another reply may go on from this one, leave an unfinished character for it to complete.
        """
        if self._stream and not self.stops.found:
            rest = "" if may_go_on else self._stream.flush()
            self._pieces.append(self.stops.add(rest, is_last=True))

    def take_text(self) -> str:
        """Return the new text that can no longer be part of a stop string or of a character."""
        text = "".join(self._pieces)
        self._pieces = []
        return text
