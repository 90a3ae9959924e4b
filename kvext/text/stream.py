"""Decodes one token at a time."""

from collections.abc import Callable, Sequence

from kvext.record import Record

_LONGEST_CHARACTER = 4  # in tokens, of one byte each


class TextStream(Record):
    """Turns tokens into text as they come.

    A token's text depends on its neighbours, so each is decoded together with the tokens of the
    previous piece of text. The tokenizers library has such a stream, but it raises on invalid
    UTF-8, which sampling can produce.
    """

    growing = ("_pending",)

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int] = ()) -> None:
        """Go on from a text whose last few tokens are `after`."""
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []
        self._n_shown = 0  # how many characters of the pending tokens' text have been returned
        known = [token for token in after if token >= 0]
        while known and decode(known).startswith("\ufffd"):  # it starts inside a character
            del known[0]
        for token in known:
            self.add(token)

    def add(self, token: int) -> str:
        """Return the text that the token completes."""
        self._pending.append(token)
        text = self._pending_text()
        if len(text) == self._n_shown and self._has_no_text(token):
            # Such a token may remove the next one's leading space, so the last of a run is kept.
            if self._pending[1:] and self._has_no_text(self._pending[-2]):
                self._pending = [*self._pending[:-2], token]
            return ""
        # Bytes of an unfinished character decode to the replacement character.
        piece = self._show(text, len(text.rstrip("\ufffd")))
        return piece + self._settled(text) if len(self._pending) > 4 * _LONGEST_CHARACTER else piece

    def _has_no_text(self, token: int) -> bool:
        """Return whether the token decodes to nothing wherever it stands, as a special one does."""
        return not self._decode([token, token])

    def _settled(self, text: str) -> str:
        """Return the text of all but the last few pending tokens, and stop holding those.

        Otherwise, in a long run of invalid bytes, each new token would decode the whole run again.
        """
        n_before = len(self._decode(self._context))
        for n_kept in range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER):
            settled = self._pending[:-n_kept]
            kept = self._pending[-n_kept:]
            start = self._decode(self._context + settled)[n_before:]
            if start + self._decode(settled + kept)[len(self._decode(settled)) :] == text:
                piece = start[self._n_shown :]
                self._context = settled
                self._pending = kept
                self._n_shown = max(self._n_shown - len(start), 0)
                return piece
        return ""

    def flush(self) -> str:
        """Return the text that is held back, even if it is an unfinished character."""
        text = self._pending_text()
        return self._show(text, len(text))

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _show(self, text: str, end: int) -> str:
        piece = text[self._n_shown : end]
        self._n_shown = max(self._n_shown, end)
        if 0 < end == len(text):
            self._context = self._pending
            self._pending = []
            self._n_shown = 0
        return piece
