"""Phi-3-small's vocabulary: OpenAI's cl100k, with special tokens for chat."""

import re
from collections.abc import Callable, Collection
from typing import Any

from kvext.errors import import_extra

# cl100k splits text with this pattern before it merges bytes. tiktoken has the pattern too, but
# gives it out only together with a download of the vocabulary.
_SPLIT_PATTERN = "|".join(
    [
        r"'(?i:[sdmt]|ll|ve|re)",
        r"[^\r\n\p{L}\p{N}]?+\p{L}++",
        r"\p{N}{1,3}+",
        r" ?[^\s\p{L}\p{N}]++[\r\n]*+",
        r"\s*[\r\n]",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_SPECIAL = {
    "<|endoftext|>": 100257,
    "<|system|>": 100261,
    "<|user|>": 100262,
    "<|assistant|>": 100263,
    "<|end|>": 100266,
}
_ANY_SPECIAL = re.compile(f"({'|'.join(map(re.escape, _SPECIAL))})")


class TiktokenCodec:
    """A codec on the tiktoken library. `ranks` gives the id of each ordinary token's bytes."""

    def __init__(self, ranks: dict[bytes, int]) -> None:
        tiktoken = import_extra("tiktoken", "tiktoken")
        self._ranks = ranks
        self._ordinary_ids = set(ranks.values())
        self.special = _SPECIAL
        self.added = frozenset(_SPECIAL)
        self._encoding = tiktoken.Encoding(
            "phi3small", pat_str=_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=_SPECIAL
        )
        self.size: int = self._encoding.n_vocab

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._encoding.encode(text, allowed_special="all"))

    def encoder_without(
        self, separator: str, spellings: Collection[str]
    ) -> Callable[[str], list[int]]:
        def encode(text: str) -> list[int]:
            ids = []
            for part in _ANY_SPECIAL.split(text):
                if part in _SPECIAL:
                    ids.append(_SPECIAL[part])
                else:
                    ids += self._encoding.encode_ordinary(part.replace(separator, ""))
            return ids

        return encode

    def decode(self, ids: list[int], skip_special: bool) -> str:
        special_ids = () if skip_special else _SPECIAL.values()
        kept = [token for token in ids if token in self._ordinary_ids or token in special_ids]
        return str(self._encoding.decode(kept))

    def token_id(self, token: str) -> int | None:
        return _SPECIAL.get(token, self._ranks.get(token.encode()))

    def for_guidance(self, vocab_size: int, eos: int) -> Any:
        library = import_extra("llguidance.tiktoken", "guidance")
        return library.lltokenizer_from_encoding(self._encoding, n_vocab=vocab_size, eos_token=eos)
