"""The bans and biases that a model's generation_config.json puts on its tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvext.checks import INT32_MAX, checked_float, checked_int
from kvext.errors import InputError, shown
from kvext.sampling.processing import LARGEST_BIAS, Additions
from kvext.settings import Settings

_Tokens = tuple[int, ...]


class TokenRules:
    """Says what is added to the logits that follow given tokens, with transformers' meanings.

    A ban adds minus infinity, so no bias, penalty or grammar can lift it. The rules belong to the
    model and not to the options, so they hold in every search, and are never saved with one.
    """

    def __init__(self, generation: Settings, vocab_size: int, eos: tuple[int, ...]) -> None:
        self.min_new_tokens = generation.size("min_new_tokens", 0, low=0, high=INT32_MAX)
        # As in transformers, an id that the model lacks may be suppressed, but not biased.
        suppressed, at_start = (
            [token for token in generation.ids(key) if token < vocab_size]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        biases: dict[_Tokens, float] = generation.read(
            "sequence_bias", {}, lambda value: _biases(value, vocab_size)
        )
        bad_words: list[_Tokens] = generation.read(
            "bad_words_ids", [], lambda value: _words(value, vocab_size)
        )
        # A stop id alone is no bad word, or a reply could never end.
        banned = [word for word in bad_words if len(word) > 1 or word[0] not in eos]
        banned += [(token,) for token in suppressed]
        self.never_chosen = sorted({word[0] for word in banned if len(word) == 1})

        by_prefix: dict[_Tokens, dict[int, float]] = defaultdict(dict)
        for word, bias in (biases | dict.fromkeys(banned, -math.inf)).items():
            by_prefix[word[:-1]][word[-1]] = bias
        self._by_prefix = {prefix: _additions(each) for prefix, each in by_prefix.items()}
        self._prefix_lengths = sorted(set(map(len, by_prefix)))
        self._at_start = _additions(dict.fromkeys(at_start, -math.inf)) if at_start else None
        self.has_additions = bool(by_prefix or at_start)

    def additions(self, tokens: Sequence[int], length: int, starts_reply: bool) -> list[Additions]:
        """Return the additions to the logits that follow the first `length` of the tokens."""
        found = [self._at_start] if starts_reply and self._at_start else []
        for size in self._prefix_lengths:
            if size > length:
                break
            prefix = tuple(tokens[length - size : length])
            if prefix in self._by_prefix:
                found.append(self._by_prefix[prefix])
        return found


def _additions(biases: dict[int, float]) -> Additions:
    return np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)


def _words(value: Any, vocab_size: int) -> list[_Tokens]:
    if not isinstance(value, list):
        raise InputError(f"bad_words_ids is {shown(value)}, but must be a list of lists of ids")
    return [_word("bad_words_ids", word, vocab_size) for word in value]


def _biases(value: Any, vocab_size: int) -> dict[_Tokens, float]:
    is_pairs = isinstance(value, list) and all(
        isinstance(pair, list) and len(pair) == 2 for pair in value
    )
    if not is_pairs:
        raise InputError(f"sequence_bias is {shown(value)}, but must be a list of [ids, bias]")
    return {_word("sequence_bias", word, vocab_size): _bias(bias) for word, bias in value}


def _bias(value: Any) -> float:
    if value == -math.inf:
        return -math.inf
    return checked_float("each bias of sequence_bias", value, -LARGEST_BIAS, LARGEST_BIAS)


def _word(key: str, ids: Any, vocab_size: int) -> _Tokens:
    if not (isinstance(ids, list) and ids):
        raise InputError(f"{key} holds {shown(ids)} where there must be a list of ids")
    return tuple(checked_int(f"each id of {key}", token, high=vocab_size - 1) for token in ids)
