"""Follows a sequence with a grammar's matcher, and gives the tokens that the grammar allows."""

import functools
import os
from array import array
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.cache.row import common_prefix
from kvext.errors import InputError, import_extra, shown
from kvext.runtime.logits import RowLogits
from kvext.search.sequence import APPENDED, Sequence
from kvext.text.grammar import Grammar

Mask = NDArray[np.bool_]  # [vocab_size]: the tokens that may follow


class Guide:
    """Keeps a grammar's state. Like K/V, it is derived from the tokens, so it follows every edit.

    The grammar sees only generated tokens. An append starts it again if it was satisfied, or if
    the append holds a special token.
    """

    def __init__(
        self, grammar: Grammar, vocab_size: int, eos: tuple[int, ...], suppressed: list[int]
    ) -> None:
        self.grammar = grammar
        self._vocab_size = vocab_size
        self._eos = list(eos)
        self._suppressed = np.array(suppressed, np.int64)
        self._start = 0  # where in the history the grammar starts
        self._history: array[int] | None = None  # the one that it last read
        self._n_read = 0  # entries of that history
        self._matcher = grammar.start.deep_copy()
        self._consumed: list[int] = []  # A run of appended tokens is one APPENDED here.

    def matcher_at(self, sequence: Sequence) -> Any:
        """Return a matcher that has consumed the sequence. It is valid until the next call."""
        history = sequence.history
        was_whole = self._history is not None and self._start == sequence.grammar_starts[-1]
        # A history is only ever extended or replaced, so the same one can only have grown.
        has_only_grown = self._history is history
        self._history = None  # If this call is cut short, the next one starts from nothing.
        self._start = sequence.grammar_starts[-1]
        if not was_whole:
            self._reset()
        if was_whole and has_only_grown:
            self._consume(history[self._n_read :].tolist())
        else:
            self._catch_up(_with_appends_merged(history[self._start :]))
        self._n_read = len(history)
        self._history = history
        return self._matcher

    def mask(self, bits: NDArray[np.uint8]) -> Mask | InputError:
        """Turn the bits that its matcher has just computed into a mask, or into its error."""
        if self._matcher.is_error():
            self._history = None
            return InputError(f"guidance failed: {self._matcher.get_error()}")
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._eos] |= mask[self._eos[0]]  # The matcher knows only the first stop id.
        n_suppressed = np.count_nonzero(mask[self._suppressed])
        if n_suppressed and n_suppressed == np.count_nonzero(mask):
            return InputError(
                f"guidance failed: the grammar allows only {shown(np.flatnonzero(mask).tolist())} "
                "here, and the model's generation_config.json suppresses those ids"
            )
        return mask

    def without_unwanted_call(self, mask: Mask, logits: RowLogits) -> Mask:
        """Return the mask without the start of a tool call, if the model wants something else.

        A model that wants to answer in prose gives almost no probability to either a call or JSON.
        If the larger of those two tiny values decided, the model would often repeat its last call.
        """
        starts = list(self.grammar.call_starts)
        may_call = bool(starts) and mask[starts].any()
        if not may_call or mask[int(logits.stored.argmax())]:
            return mask
        others = mask.copy()
        others[starts] = False
        return others if others.any() else mask

    def _reset(self) -> None:
        self._matcher = self.grammar.start.deep_copy()
        self._consumed = []

    def _catch_up(self, entries: list[int]) -> None:
        undone = self._consumed[common_prefix(self._consumed, entries) :]
        if undone:
            if APPENDED not in undone and self._matcher.rollback(len(undone)):
                del self._consumed[-len(undone) :]
            else:
                self._reset()
        self._consume(entries[len(self._consumed) :])

    def _consume(self, entries: list[int]) -> None:
        for token in entries:
            if token != APPENDED:
                self._matcher.consume_token(token)
            elif not self._consumed or self._consumed[-1] == APPENDED:
                continue
            elif self._matcher.is_accepting():
                self._matcher = self.grammar.start.deep_copy()
            self._consumed.append(token)


def _with_appends_merged(history: "array[int]") -> list[int]:
    """Return the generated tokens, with one APPENDED for each run of appended ones after any."""
    entries = np.array(history)
    is_kept = entries != APPENDED
    is_kept[1:] |= entries[:-1] != APPENDED
    return list(entries[is_kept].tolist())


def masks(guided: dict[Sequence, Guide]) -> dict[Sequence, Mask | InputError]:
    """Compute the sequences' masks in parallel.

    The beams of one prompt share a guide, and so a matcher. They are done in successive rounds.
    """
    found: dict[Sequence, Mask | InputError] = {}
    while len(found) < len(guided):
        in_round: dict[Guide, Sequence] = {}
        for sequence, guide in guided.items():
            if sequence not in found:
                in_round.setdefault(guide, sequence)
        matchers = [guide.matcher_at(sequence) for guide, sequence in in_round.items()]
        all_bits = _bits(matchers, next(iter(in_round)).grammar.n_mask_words)
        for (guide, sequence), bits in zip(in_round.items(), all_bits, strict=True):
            found[sequence] = guide.mask(bits)
    return found


def _bits(matchers: list[Any], n_words: int) -> NDArray[np.uint8]:
    if len(matchers) == 1:
        return np.frombuffer(matchers[0].compute_bitmask(), np.uint8)[None]
    words = np.empty((len(matchers), n_words), np.int32)
    fill = import_extra("llguidance.numpy", "guidance").fill_next_token_bitmask_par
    fill(_executor(os.getpid()), [(matcher, i) for i, matcher in enumerate(matchers)], words)
    return words.view(np.uint8)


@functools.cache
def _executor(process_id: int) -> Any:
    """Return this process's thread pool. A forked process has none of its parent's threads."""
    return import_extra("llguidance", "guidance").LLExecutor(torch.get_num_threads())
