"""Decoding one token at a time."""

from collections.abc import Callable, Sequence


class TextStream:
    """A token's text depends on its neighbours, so each is decoded after the last piece's tokens.

    The tokenizers library has such a stream, but it raises on invalid UTF-8, which sampling gives.
    """

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int] = ()) -> None:
        """`after` is the last few tokens of the text that is being continued."""
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []
        known = [token for token in after if token >= 0]
        while known and decode(known).startswith("\ufffd"):  # it starts inside a character
            del known[0]
        for token in known:
            self.add(token)

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._unread()
        # Bytes of an unfinished character decode to the replacement character.
        return "" if piece.endswith("\ufffd") else self._take(piece)

    def flush(self) -> str:
        """What is held back, even if it is an unfinished character."""
        return self._take(self._unread())

    def _unread(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _take(self, piece: str) -> str:
        if piece:
            self._context, self._pending = self._pending, []
        return piece
