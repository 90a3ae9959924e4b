"""Taking back an edit that was cut short, at whatever point. Ctrl-C can come between any two lines.

It counts on one rule: a search's arrays and lists are only ever extended or replaced.
"""

from typing import Any

from kvext.cache.planner import common_prefix
from kvext.search.search import Search


class Savepoint:
    def __init__(self, search: Search) -> None:
        self._rows = search.setup.runtime.rows
        sequences = search.all_sequences()
        holders = [search, search.scores, *search.lanes, *(s.trail for s in sequences)]
        self._attributes = [(holder, vars(holder).copy()) for holder in holders]
        # A drafted chain is not kept, or its pages could not go to make room.
        self._attributes += [(s, vars(s) | {"ahead": None}) for s in sequences]
        self._contents = [(s.row, s.row.tokens, s.row.embeddings, s.row.gaps) for s in sequences]
        self._lengths: list[tuple[Any, int]] = [
            (values, len(values))
            for s in sequences
            for values in (s.tokens, s.padding, s.row.tokens, s.trail.entries, s.trail.indices)
        ]
        lanes = search.lanes if search.setup.options.samples else []
        bits = [lane.random.numbers.bit_generator for lane in lanes]
        self._random_states = [(each, each.state) for each in bits]

    def restore(self) -> None:
        for holder, attributes in self._attributes:
            vars(holder).update(attributes)
        for values, length in self._lengths:
            del values[length:]
        for bits, state in self._random_states:
            bits.state = state
        for row, tokens, embeddings, gaps in self._contents:
            # Its K/V is for the edited tokens, and holds as far as those are the same.
            moved = [index for index, _ in set(gaps) ^ set(row.gaps)]
            self._rows.uncache(row, min([common_prefix(tokens, row.tokens), *moved]))
            row.tokens, row.embeddings, row.gaps = tokens, embeddings, gaps
