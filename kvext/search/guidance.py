"""Grammar-constrained decoding, through llguidance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.cache.planner import common_prefix
from kvext.errors import InputError, checked_choice, import_extra
from kvext.search.sequence import Sequence
from kvext.search.trail import APPENDED

_COMPILERS = {
    "json_schema": "grammar_from_json_schema",
    "regex": "grammar_from_regex",
    "lark_grammar": "grammar_from_lark",
}


@dataclass(frozen=True)
class Grammar:
    kind: str
    text: str
    start: Any  # a matcher that has consumed nothing
    vocab_size: int
    skips_forced: bool  # a token that the grammar forces needs no logits


def compile_grammar(
    kind: str, text: str, skips_forced: bool, vocabulary: Any, vocab_size: int
) -> Grammar:
    checked_choice("the guidance type", kind, tuple(_COMPILERS))
    matcher_class = import_extra("llguidance", "guidance").LLMatcher
    try:
        matcher = matcher_class(
            vocabulary, getattr(matcher_class, _COMPILERS[kind])(text), log_level=0
        )
    except ValueError as error:
        raise InputError(f"the {kind} is not valid: {error}") from error
    if matcher.is_error():
        raise InputError(f"the {kind} is not valid: {matcher.get_error()}")
    return Grammar(kind, text, matcher, vocab_size, skips_forced)


class Guide:
    """Like K/V, a grammar's state is derived from the tokens, so it follows every edit.

    The grammar sees only generated tokens. An append after it is satisfied starts it anew.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._forget()

    def allowed(self, sequence: Sequence) -> NDArray[np.bool_]:
        """[vocab_size]: the tokens that may follow the sequence."""
        trail = np.array(sequence.trail.entries)
        is_generated = trail != APPENDED
        # A run of appended tokens counts as one.
        trail = trail[is_generated | np.concatenate([[False], is_generated[:-1]])]
        try:
            self._catch_up(trail.tolist())
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                raise InputError(f"guidance failed: {self._matcher.get_error()}")
        except BaseException:
            self._forget()
            raise
        return np.unpackbits(mask, count=self._grammar.vocab_size, bitorder="little").view(np.bool_)

    def _forget(self) -> None:
        self._matcher = self._grammar.start.deep_copy()
        self._trail: list[int] = []

    def _catch_up(self, trail: list[int]) -> None:
        if undone := self._trail[common_prefix(self._trail, trail) :]:
            if APPENDED not in undone and self._matcher.rollback(len(undone)):
                del self._trail[-len(undone) :]
            else:
                self._forget()
        for token in trail[len(self._trail) :]:
            if token != APPENDED:
                self._matcher.consume_token(token)
            elif self._matcher.is_accepting():
                self._matcher = self._grammar.start.deep_copy()
        self._trail = trail
