"""Decoding one token at a time."""

from collections.abc import Callable, Sequence

_LONGEST_CHARACTER = 4  # in tokens, of one byte each


class TextStream:
    """A token's text depends on its neighbours, so each is decoded after the last piece's tokens.

    The tokenizers library has such a stream, but it raises on invalid UTF-8, which sampling gives.
    """

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int] = ()) -> None:
        """`after` is the last few tokens of the text that is being continued."""
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []
        self._n_shown = 0  # characters of the pending tokens' text
        known = [token for token in after if token >= 0]
        while known and decode(known).startswith("\ufffd"):  # it starts inside a character
            del known[0]
        for token in known:
            self.add(token)

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if len(text) == self._n_shown and self._has_no_text(token):
            # It may take the next token's space, so the last of a run of these is kept.
            if self._pending[1:] and self._has_no_text(self._pending[-2]):
                del self._pending[-2]
            return ""
        # Bytes of an unfinished character decode to the replacement character.
        piece = self._show(text, len(text.rstrip("\ufffd")))
        return piece + self._settled(text) if len(self._pending) > 4 * _LONGEST_CHARACTER else piece

    def _has_no_text(self, token: int) -> bool:
        """Anywhere, as a special token has none."""
        return not self._decode([token, token])

    def _settled(self, text: str) -> str:
        """In a long run of invalid bytes, lets go of all but the last few tokens. Otherwise each
        new one would decode the whole run again."""
        n_before = len(self._decode(self._context))
        for n_kept in range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER):
            settled, kept = self._pending[:-n_kept], self._pending[-n_kept:]
            start = self._decode(self._context + settled)[n_before:]
            if start + self._decode(settled + kept)[len(self._decode(settled)) :] == text:
                piece = start[self._n_shown :]
                self._context, self._pending = settled, kept
                self._n_shown = max(self._n_shown - len(start), 0)
                return piece
        return ""

    def flush(self) -> str:
        """What is held back, even if it is an unfinished character."""
        text = self._pending_text()
        return self._show(text, len(text))

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _show(self, text: str, end: int) -> str:
        piece, self._n_shown = text[self._n_shown : end], max(self._n_shown, end)
        if 0 < end == len(text):
            self._context, self._pending, self._n_shown = self._pending, [], 0
        return piece
