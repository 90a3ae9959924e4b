"""The interface of a model's tokenizer, and its implementation for tokenizer.json."""

import re
from collections.abc import Callable, Collection
from typing import Any, Protocol

import tokenizers

from kvext.errors import InputError, import_extra

_LEADING_SPACE = re.compile("^▁|^<0x20>$")  # the two ways in which SentencePiece spells it


class Codec(Protocol):
    """Converts between text and token ids, whichever kind of file the vocabulary came from."""

    size: int  # one more than the largest id
    special: dict[str, int]  # the special tokens' ids, by their spellings
    added: frozenset[str]  # the spellings that are found in a text before it is split into words

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """Encode the text. `add_special` adds what the tokenizer puts around a text, like BOS."""

    def encoder_without(
        self, separator: str, spellings: Collection[str]
    ) -> Callable[[str], list[int]]:
        """Return a function that encodes a text as if the separator were not in it.

        If the separator breaks up one of these added tokens' spellings, that is ordinary text.
        """

    def decode(self, ids: list[int], skip_special: bool) -> str:
        """Decode the ids. An id that is not in the vocabulary gives no text."""

    def token_id(self, token: str) -> int | None:
        """Return the id of the token with this spelling, if there is one."""

    def for_guidance(self, vocab_size: int, eos: int) -> Any:
        """Return the same vocabulary as an llguidance tokenizer."""


class JsonCodec:
    """A codec on Hugging Face's tokenizers library, which reads tokenizer.json."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.added = frozenset(token.content for token in added.values())
        self._special_ids = frozenset(self.special.values())
        decoder = self._tokenizer.decoder
        self._strips_first_space = bool(decoder) and decoder.decode(["▁a", "▁a"]) == "a a"

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return _encode(self._tokenizer, text, add_special)

    def encoder_without(
        self, separator: str, spellings: Collection[str]
    ) -> Callable[[str], list[int]]:
        # The library finds added tokens before it normalises a text, unless they ask otherwise. So
        # a second tokenizer, which shares the vocabulary, takes the separator out as it normalises.
        original = self._tokenizer
        tokenizer = tokenizers.Tokenizer(original.model)
        steps = [tokenizers.normalizers.Replace(separator, ""), original.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence(
            [step for step in steps if step is not None]
        )
        tokenizer.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token.content not in spellings,
                )
                for token in added.values()
            ]
        )
        own_ids = {tokenizer.token_to_id(token.content): index for index, token in added.items()}
        return lambda text: [own_ids.get(index, index) for index in _encode(tokenizer, text, False)]

    def decode(self, ids: list[int], skip_special: bool) -> str:
        if not self._strips_first_space:
            return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special))
        # SentencePiece puts a space before a text. As in onnxruntime-genai, we remove that space
        # only after a special token, because the first id may continue an earlier text. The library
        # always removes it from the first piece, so a dummy letter goes first and is cut off again.
        pieces = ["a"]
        follows_special = False
        for token in ids:
            piece = self._tokenizer.id_to_token(token)
            is_special = piece is None or token in self._special_ids
            if piece is not None and not (is_special and skip_special):
                pieces.append(_LEADING_SPACE.sub("", piece) if follows_special else piece)
            follows_special = is_special
        return str(self._tokenizer.decoder.decode(pieces)[1:])

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        if found is None and len(token) == 1 and token.isascii():
            # SentencePiece has a byte token for a character that has no piece of its own.
            found = self._tokenizer.token_to_id(f"<0x{ord(token):02X}>")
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
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the model's tokenizer cannot encode this text: {error}") from error
