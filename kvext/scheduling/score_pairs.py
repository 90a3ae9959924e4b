"""Scores many continuations, several of them in each pass."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.checks import checked_items
from kvext.core import ModelCore
from kvext.errors import CacheFullError, InputError, shown
from kvext.runtime.runtime import Chunking
from kvext.scheduling.prompts import ids_of
from kvext.search.outputs import compute_logits, scores
from kvext.search.scoring import check_scorable
from kvext.search.sequence import Sequence

Pair = tuple[tuple[int, ...], list[int]]
Scores = NDArray[np.float32]

# The limits of a group of pairs that are scored together.
_MOST_CONTEXTS = 16
_MOST_PAIRS = 256


def scores_in_order(core: ModelCore, pairs: Iterator[Any]) -> Iterator[Scores]:
    """Yield each pair's scores. An error is raised after the scores that come before it."""
    group: list[Pair] = []
    first = 0  # the group's first index
    while True:
        try:
            pair = _checked(core, next(pairs), first + len(group))
        except Exception as error:
            yield from _scored(core, group, first)
            if isinstance(error, StopIteration):
                return
            raise
        contexts = {context for context, _ in (*group, pair)}
        if len(group) == _MOST_PAIRS or len(contexts) > _MOST_CONTEXTS:
            yield from _scored(core, group, first)
            first += len(group)
            group = []
        group.append(pair)


def _checked(core: ModelCore, pair: Any, index: int) -> Pair:
    try:
        parts = list(itertools.islice(checked_items("it", pair, "a context and a continuation"), 3))
        if len(parts) != 2:
            raise InputError(f"it is {shown(pair)}, but must be a context and a continuation")
        before = ids_of(core, "the context", parts[0])
        if not before:
            raise InputError("the context is empty")
        tokens = ids_of(core, "the continuation", parts[1], starts_text=False)
        check_scorable(len(before), len(tokens), core.context_length)
    except (InputError, TypeError) as error:
        raise type(error)(f"pairs[{index}]: {error}") from None
    return tuple(before), tokens


def _scored(core: ModelCore, group: list[Pair], first: int) -> Iterator[Scores]:
    """Yield the group's scores. If it does not fit in the pool, score it in halves."""
    try:
        found = core.runtime.transactions.run(lambda: _together(core, group))
    except CacheFullError as error:
        if len(group) == 1:
            raise CacheFullError(f"pairs[{first}]: {error}") from None
    else:
        yield from found
        return
    half = len(group) // 2
    yield from _scored(core, group[:half], first)
    yield from _scored(core, group[half:], first + half)


def _together(core: ModelCore, group: list[Pair]) -> list[Scores]:
    runtime = core.runtime
    contexts = {context: Sequence(runtime.rows) for context, _ in group}
    for context, sequence in contexts.items():
        runtime.rows.set_adapter(sequence.row, core.defaults.adapter)
        sequence.append(list(context))
    compute_logits(runtime, contexts.values(), Chunking())
    return scores(runtime, [(contexts[context], tokens) for context, tokens in group], Chunking())
