"""Keeps a short append's final states, from which `get_output` needs only the model's head."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvext.cache.row import Row
from kvext.cache.step import Step
from kvext.runtime.observer import UNOBSERVED, Observer

# The tokens of a longer append stop at the last layer that stores K/V, so they have no such states.
MOST_KEPT = 32


class KeptStates(NamedTuple):
    """Holds the final normed states of a pass's last real tokens, [n, hidden_size]."""

    states: Tensor
    # The states are valid while the sequence has this same `last_pass` object and this adapter.
    last_pass: range
    adapter_fingerprint: str | None

    @classmethod
    def of(cls, states: Tensor, last_pass: range, row: Row) -> "KeptStates":
        return cls(states, last_pass, row.adapter and row.adapter.fingerprint)

    def last(self, count: int, last_pass: range, row: Row) -> Tensor | None:
        """Return the states of the pass's last `count` tokens, or None if they are not known."""
        fingerprint = row.adapter and row.adapter.fingerprint
        if last_pass is not self.last_pass or fingerprint != self.adapter_fingerprint:
            return None
        return self.states[-count:] if count <= len(self.states) else None


class StateCollector:
    """Copies the states of each row's last `counts[row]` tokens from the passes that run them.

    It only watches, so it has no state for a token whose K/V is reused and which does not run.
    """

    def __init__(self, counts: Mapping[Row, int]) -> None:
        self._first_wanted = {row: len(row.tokens) - count for row, count in counts.items()}
        self.found: dict[Row, Tensor] = {}  # They end at the last token that the row has run.

    def observer(self, step: Step) -> Observer:
        parts = {}
        for row, segment in zip(step.segment_rows, step.segments, strict=True):
            n_wanted = segment.kv_len - self._first_wanted.get(row, segment.kv_len)
            if n_wanted > 0:
                end = segment.first + segment.size
                parts[row] = slice(end - min(n_wanted, segment.size), end)

        def keep(states: Tensor) -> None:
            for row, part in parts.items():
                earlier = [self.found[row]] if row in self.found else []
                self.found[row] = torch.cat([*earlier, states[part]])

        return Observer(on_states=keep) if parts else UNOBSERVED
