"""Grammar-constrained decoding, through llguidance."""

import functools
import os
import re
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.cache.planner import common_prefix
from kvext.checks import checked_choice
from kvext.errors import InputError, import_extra
from kvext.search.sequence import APPENDED, Sequence

Mask = NDArray[np.bool_]  # [vocab_size]: the tokens that may follow

# Unbounded, a model that would rather not write JSON writes whitespace until its limit.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}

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
    n_words: int  # in the matcher's mask, whose vocabulary may be larger than the model's
    turn_marks: frozenset[int]  # special tokens: appending one leaves an unfinished reply behind
    skips_forced: bool  # a token that the grammar forces needs no logits
    eos: tuple[int, ...]  # the matcher knows only the first, because llguidance 1.5 takes one


def compile_grammar(
    kind: str,
    text: str,
    skips_forced: bool,
    vocabulary: Any,
    vocab_size: int,
    turn_marks: frozenset[int],
    eos: tuple[int, ...],
) -> Grammar:
    checked_choice("the guidance type", kind, tuple(_COMPILERS))
    matcher_class = import_extra("llguidance", "guidance").LLMatcher
    try:
        defaults = [_JSON_DEFAULTS] if _has_free_whitespace(kind, text) else []
        grammar = getattr(matcher_class, _COMPILERS[kind])(text, *defaults)
        matcher = matcher_class(vocabulary, grammar, log_level=0)
    except ValueError as error:
        raise InputError(f"the {kind} is not valid: {error}") from error
    if matcher.is_error():
        raise InputError(f"the {kind} is not valid: {matcher.get_error()}")
    return Grammar(
        kind,
        text,
        matcher,
        vocab_size,
        -(-vocabulary.vocab_size // 32),
        turn_marks,
        skips_forced,
        eos,
    )


def _has_free_whitespace(kind: str, text: str) -> bool:
    """A pattern of ours would override a schema's own wish for none."""
    return kind == "json_schema" and not re.search(
        r"""(?<!\\)"whitespace_flexible"\s*:\s*false""", text
    )


class Guide:
    """Like K/V, a grammar's state is derived from the tokens, so it follows every edit.

    The grammar sees only generated tokens. An append after it is satisfied starts it anew, and so
    does one that holds a special token.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self._start = grammar, 0
        self._matcher: Any
        self._entries: array[int] | None  # the trail that it last read
        self._n_seen = 0  # of those entries
        self.forget()

    def matcher_at(self, sequence: Sequence) -> Any:
        """A matcher that has consumed the sequence. It holds until the next call."""
        if (start := sequence.trail.starts[-1]) != self._start:
            self.forget()
            self._start = start
        entries, seen = sequence.trail.entries, self._entries
        self._entries = None
        try:
            if seen is entries:  # a trail is only ever extended or replaced, so this one has grown
                self._consume(entries[self._n_seen :].tolist())
            else:
                trail = np.array(entries[self._start :])
                is_generated = trail != APPENDED
                self._catch_up(
                    trail[
                        is_generated | np.roll(is_generated, 1) & (np.arange(len(trail)) > 0)
                    ].tolist()
                )
        except BaseException:
            self.forget()
            raise
        self._entries, self._n_seen = entries, len(entries)
        return self._matcher

    def forget(self) -> None:
        self._entries = None
        self._matcher = self.grammar.start.deep_copy()
        self._trail: list[int] = []  # what it has consumed; a run of appended tokens counts as one

    def _catch_up(self, trail: list[int]) -> None:
        if undone := self._trail[common_prefix(self._trail, trail) :]:
            if APPENDED not in undone and self._matcher.rollback(len(undone)):
                del self._trail[-len(undone) :]
            else:
                self.forget()
        self._consume(trail[len(self._trail) :])

    def _consume(self, entries: list[int]) -> None:
        for token in entries:
            if token != APPENDED:
                self._matcher.consume_token(token)
            elif not self._trail or self._trail[-1] == APPENDED:
                continue
            elif self._matcher.is_accepting():
                self._matcher = self.grammar.start.deep_copy()
            self._trail.append(token)


def masks(asked: list[tuple[Guide, Sequence]]) -> list[Mask | InputError]:
    """They are computed side by side. A guide has one matcher, so its beams take turns."""
    found: dict[int, Mask | InputError] = {}
    while len(found) < len(asked):
        turn = {asked[i][0]: i for i in reversed(range(len(asked))) if i not in found}
        matchers = [guide.matcher_at(asked[i][1]) for guide, i in turn.items()]
        for (guide, i), matcher, bits in zip(
            turn.items(), matchers, _bits(matchers, next(iter(turn)).grammar), strict=True
        ):
            if matcher.is_error():
                found[i] = InputError(f"guidance failed: {matcher.get_error()}")
                guide.forget()
            else:
                size, eos = guide.grammar.vocab_size, list(guide.grammar.eos)
                found[i] = mask = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
                mask[eos] |= mask[eos[0]]
    return [found[i] for i in range(len(asked))]


def _bits(matchers: list[Any], grammar: Grammar) -> NDArray[np.uint8]:
    if len(matchers) == 1:
        return np.frombuffer(matchers[0].compute_bitmask(), np.uint8)[None]
    words = np.empty((len(matchers), grammar.n_words), np.int32)
    fill = import_extra("llguidance.numpy", "guidance").fill_next_token_bitmask_par
    fill(_executor(os.getpid()), [(matcher, i) for i, matcher in enumerate(matchers)], words)
    return words.view(np.uint8)


@functools.cache
def _executor(process_id: int) -> Any:
    """One for each process, because a forked one has none of its parent's threads."""
    return import_extra("llguidance", "guidance").LLExecutor(torch.get_num_threads())
