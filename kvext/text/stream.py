"""Decoding one token at a time."""

from collections.abc import Callable


class TextStream:
    """A token's text depends on its neighbours, so each is decoded after the last piece's tokens.

    The tokenizers library has such a stream, but it raises on invalid UTF-8, which sampling gives.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []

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
