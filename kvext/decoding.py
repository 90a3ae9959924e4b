"""Decodes ids to text, whole or as a stream, for the public tokenizer and the image processor."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from kvext.checks import checked_ids, checked_row_of_ids
from kvext.errors import InputError
from kvext.text.codec import Codec
from kvext.text.stream import TextStream
from kvext.vision.pictures import MOST_IMAGES


@dataclass
class TokenizerCore:
    """Holds the state that a tokenizer shares with its streams, so they see its latest options."""

    codec: Codec
    vocab_size: int
    flags: dict[str, bool] = field(
        default_factory=lambda: {"add_special_tokens": False, "skip_special_tokens": True}
    )

    def decode(self, ids: list[int]) -> str:
        return self.codec.decode(ids, self.flags["skip_special_tokens"])

    def decode_given(self, tokens: Any) -> str:
        """Check and decode a caller's ids. A negative id stands for a vector, and has no text."""
        ids = checked_row_of_ids("tokens", tokens, self.vocab_size, lowest=-MOST_IMAGES)
        return self.decode([token for token in ids if token >= 0])


class _Decoder(Protocol):
    core: TokenizerCore


class TokenizerStream:
    """Decodes tokens one at a time, as they are generated.

    The pieces join to the text of all the tokens. Only a final U+FFFD is held back, because it
    looks like an unfinished character.
    """

    def __init__(self, tokenizer: _Decoder) -> None:
        if not isinstance(getattr(tokenizer, "core", None), TokenizerCore):
            raise TypeError(f"tokenizer must be a kvext.Tokenizer, not {type(tokenizer).__name__}")
        self._vocab_size = tokenizer.core.vocab_size
        self._stream = TextStream(tokenizer.core.decode)

    def decode(self, token: Any) -> str:
        """Return the text that this token completes.

        That is empty for a special token, and for one that ends in the middle of a character.
        """
        ids = checked_ids("token", token, self._vocab_size)
        if ids.size != 1:
            raise InputError(f"token holds {ids.size} ids, but a stream takes one at a time")
        return self._stream.add(ids.item())
