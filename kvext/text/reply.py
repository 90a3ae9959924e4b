"""Tracks a growing reply: its tokens, its text, and whether a stop string or a limit ended it."""

from collections.abc import Sequence
from functools import partial

from kvext.record import Record, UndoLog
from kvext.text.chat import ChatPrompt
from kvext.text.codec import Codec
from kvext.text.reply_scanner import Part
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream

_CONTEXT_TOKENS = 16  # the text of a reply's first tokens may depend on this many before them


class Reply(Record):
    """Collects generated tokens, decodes them, and says when they end the reply."""

    growing = "tokens", "parts"

    def __init__(
        self,
        codec: Codec | None,
        prompt: Sequence[int],
        max_new_tokens: int,
        stop: Sequence[str],
        chat: ChatPrompt | None = None,
    ) -> None:
        """Start a reply to the prompt. Without a codec it has tokens, but no text.

        A chat's reply is parsed into reasoning, content and calls, and any other is all content.
        Parsing cannot be undone, so a chat's reply must not go on after a step that has failed.
        """
        self.tokens: list[int] = []
        self.parts: list[Part] = []
        self.n_reasoning_tokens = 0
        self.stops = StopStrings(stop, codec.special if codec else {})
        self._max_new_tokens = max_new_tokens
        self._n_taken = 0  # of the parts
        self._parser = chat.new_parser() if chat else None
        self._stream = None
        if codec:
            decode = partial(codec.decode, skip_special=True)
            self._stream = TextStream(decode, prompt[-_CONTEXT_TOKENS:])
            visible = chat.visible_special_tokens if chat else ()
            self._spellings = {codec.special[name]: name for name in visible}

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
            self._add_text(self._stream.add(token) + special, is_last=False)

    def finish(self, may_go_on: bool = False) -> None:
        """Release the text that was held back.

        If another reply may go on from this one, leave an unfinished character for it to complete.
        """
        if self._stream and not self.stops.found:
            rest = "" if may_go_on else self._stream.flush()
            self._add_text(rest, is_last=True)

    def take_parts(self) -> list[Part]:
        """Return what is new, and can no longer be part of a stop string, a tag or a character."""
        parts = self.parts[self._n_taken :]
        self._n_taken = len(self.parts)
        return parts

    def _add_text(self, text: str, is_last: bool) -> None:
        """Parse the text. Stop strings apply only to the content."""
        for part in self._parser.add(text, is_last) if self._parser else [Part("content", text)]:
            if part.kind == "content":
                self._add_content(part.text, is_last=False)
            else:
                self._add_content("", is_last=True)  # No stop string spans another kind of part.
                self._add_part(part._replace(text=self.stops.without_placeholders(part.text)))
        if is_last:
            self._add_content("", is_last=True)

    def _add_content(self, text: str, is_last: bool) -> None:
        if not self.stops.found:
            content = self.stops.add(text, is_last)
            if content:
                self.parts.append(Part("content", content))

    def _add_part(self, part: Part) -> None:
        if part.text and not self.stops.found:
            self.parts.append(part)
            if part.kind == "reasoning":
                self.n_reasoning_tokens = len(self.tokens)
