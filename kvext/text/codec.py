"""A checkpoint's vocabulary, behind one interface."""

import re
from typing import Any, Protocol

import tokenizers

from kvext.errors import InputError, import_extra

_SPACE = re.compile("^▁|^<0x20>$")  # at the start of a SentencePiece token


class Codec(Protocol):
    size: int
    special: dict[str, int]

    def encode(self, text: str, add_special: bool = False) -> list[int]: ...
    def encode_literally(self, text: str) -> list[int]:
        """A special token's spelling is ordinary text here."""

    def decode(self, ids: list[int], skip_special: bool) -> str: ...
    def token_id(self, token: str) -> int | None: ...
    def for_guidance(self, vocab_size: int, eos: int) -> Any:
        """The same vocabulary, as llguidance takes it."""


class JsonCodec:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self._literal: tokenizers.Tokenizer | None = None
        self._special_ids = frozenset(self.special.values())
        decoder = self._tokenizer.decoder
        self._strips_first_space = bool(decoder) and decoder.decode(["▁a", "▁a"]) == "a a"

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return _encode(self._tokenizer, text, add_special)

    def encode_literally(self, text: str) -> list[int]:
        if self._literal is None:
            self._literal = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
            self._literal.encode_special_tokens = True
        return _encode(self._literal, text, add_special=False)

    def decode(self, ids: list[int], skip_special: bool) -> str:
        if not self._strips_first_space:
            return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special))
        # SentencePiece puts a space before a text. As in onnxruntime-genai, it is taken off only
        # after a special token, since other ids may go on from earlier text. The library would
        # take it off the first piece, so a letter stands in front.
        pieces, starts_text = ["a"], False
        for token in ids:
            piece = self._tokenizer.id_to_token(token)
            is_special = piece is None or token in self._special_ids
            if piece is not None and not (is_special and skip_special):
                pieces.append(_SPACE.sub("", piece) if starts_text else piece)
            starts_text = is_special
        return str(self._tokenizer.decoder.decode(pieces)[1:])

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        if found is None and len(token) == 1 and token.isascii():
            found = self._tokenizer.token_to_id(f"<0x{ord(token):02X}>")  # SentencePiece's byte
        return found

    def for_guidance(self, vocab_size: int, eos: int) -> Any:
        library = import_extra("llguidance", "guidance")
        size = max(vocab_size, self.size)
        try:
            return library.LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=eos)
        except ValueError as error:
            raise InputError(f"guidance cannot use this model's tokenizer: {error}") from error


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special: bool) -> list[int]:
    try:
        return list(tokenizer.encode(text, add_special_tokens=add_special).ids)
    except Exception as error:
        raise InputError(f"the model's tokenizer cannot encode this text: {error}") from error
