"""Scores many continuations, a group of them to a pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.checks import checked_items
from kvext.core import ModelCore
from kvext.errors import CacheFullError, InputError, shown
from kvext.runtime.runtime import Pace
from kvext.scheduling.prompts import ids_of
from kvext.search.outputs import Outputs, check_scorable
from kvext.search.sequence import Sequence

Pair = tuple[tuple[int, ...], list[int]]
Scores = NDArray[np.float32]

_MOST_CONTEXTS, _MOST_PAIRS = 16, 256  # in a group


def scores_in_order(model: ModelCore, pairs: Iterator[Any]) -> Iterator[Scores]:
    """An error is raised in its turn, after the scores before it."""
    group: list[Pair] = []
    first = 0  # the group's first index
    while True:
        try:
            pair = _checked(model, next(pairs), first + len(group))
        except Exception as error:
            yield from _scored(model, group, first)
            if isinstance(error, StopIteration):
                return
            raise
        if len(group) == _MOST_PAIRS or len({c for c, _ in (*group, pair)}) > _MOST_CONTEXTS:
            yield from _scored(model, group, first)
            group, first = [], first + len(group)
        group.append(pair)


def _checked(model: ModelCore, pair: Any, index: int) -> Pair:
    try:
        parts = checked_items("it", pair, "a context and a continuation")
        context, continuation, extra = (next(parts, ...) for _ in range(3))
        if continuation is ... or extra is not ...:
            raise InputError(f"it is {shown(pair)}, but must be a context and a continuation")
        if not (before := ids_of(model, "the context", context)):
            raise InputError("the context is empty")
        tokens = ids_of(model, "the continuation", continuation)
        check_scorable(len(before), len(tokens), model.context_length)
    except (InputError, TypeError) as error:
        raise type(error)(f"pairs[{index}]: {error}") from None
    return tuple(before), tokens


def _scored(model: ModelCore, group: list[Pair], first: int) -> Iterator[Scores]:
    """A group that does not fit in the pool goes in halves."""
    try:
        found = _in_one_pass(model, group)
    except CacheFullError as error:
        if len(group) == 1:
            raise CacheFullError(f"pairs[{first}]: {error}") from None
    else:
        yield from found
        return
    half = len(group) // 2
    yield from _scored(model, group[:half], first)
    yield from _scored(model, group[half:], first + half)


def _in_one_pass(model: ModelCore, group: list[Pair]) -> list[Scores]:
    outputs = Outputs(model.runtime, Pace())
    with model.runtime.exclusive():
        contexts = {context: Sequence(model.runtime.rows) for context, _ in group}
        for context, sequence in contexts.items():
            model.runtime.rows.set_adapter(sequence.row, model.own_adapter)
            sequence.extend(list(context))
        outputs.compute(dict.fromkeys(contexts.values()))
        return outputs.scores([(contexts[context], tokens) for context, tokens in group])
