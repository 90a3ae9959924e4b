"""A checkpoint's vocabulary, behind one interface."""

from typing import Any, Protocol

import tokenizers

from kvext.errors import InputError, import_extra
from kvext.nn.settings import LARGEST_SIZE
from kvext.nn.source import Source
from kvext.text import tiktoken_codec


class Codec(Protocol):
    size: int
    special: dict[str, int]

    def encode(self, text: str, add_special: bool = False) -> list[int]: ...
    def encode_literally(self, text: str) -> list[int]:
        """A special token's spelling is ordinary text here."""

    def decode(self, ids: list[int], skip_special: bool) -> str: ...
    def token_id(self, token: str) -> int | None: ...
    def for_guidance(self, vocab_size: int, eos: list[int]) -> Any:
        """The same vocabulary, as llguidance takes it."""


class JsonCodec:
    def __init__(self, source: Source) -> None:
        definition = source.text("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise source.damaged("tokenizer.json", error) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        if self.size > LARGEST_SIZE:
            raise source.damaged("tokenizer.json", f"it has the id {self.size - 1}")
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self._literal: tokenizers.Tokenizer | None = None

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return _encode(self._tokenizer, text, add_special)

    def encode_literally(self, text: str) -> list[int]:
        if self._literal is None:
            self._literal = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
            self._literal.encode_special_tokens = True
        return _encode(self._literal, text, add_special=False)

    def decode(self, ids: list[int], skip_special: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def for_guidance(self, vocab_size: int, eos: list[int]) -> Any:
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
        raise InputError(f"the model's tokenizer.json cannot encode this text: {error}") from error


def has_codec(source: Source) -> bool:
    return source.has("tokenizer.json") or source.has(tiktoken_codec.FILE)


def read_codec(source: Source) -> Codec:
    if not source.has("tokenizer.json") and source.has(tiktoken_codec.FILE):
        return tiktoken_codec.TiktokenCodec(source)
    return JsonCodec(source)
