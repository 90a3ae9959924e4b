"""What a row's logits must be after any edits, from one masked transformers pass."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from tests.checkpoints import THRESHOLD


class Entry(NamedTuple):
    token: int
    position: int
    sees: tuple[int, ...]  # the entries that it attended to


@dataclass
class OracleRow:
    """Every token that a kept one has seen, even if it was dropped since."""

    entries: list[Entry] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    threshold: float = THRESHOLD  # of the rope's regimes
    is_long: bool = False  # the regime of the last pass
    saw: tuple[int, ...] | None = None  # by the pass that gave the logits, if there was one

    @property
    def tokens(self):
        return [self.entries[index].token for index in self.kept]

    @property
    def extent(self):
        return self.entries[self.kept[-1]].position + 1 if self.kept else 0

    @property
    def is_compacted(self):
        return self.extent != len(self.kept)

    def copy(self):
        return replace(self, entries=self.entries[:], kept=self.kept[:])

    def extend(self, tokens):
        for token in tokens:
            self._add(token, self.extent)
        self.saw = None

    def rewind(self, length):
        if length < len(self.kept):
            self.kept, self.saw = self.kept[:length], None

    def compact(self, keep_index):
        if keep_index:
            keeps_last = keep_index[-1] == len(self.kept) - 1
            self.rewind(keep_index[-1] + 1)
            self.run()
            self.saw = self.saw if keeps_last else None
        self.kept = [self.kept[index] for index in keep_index]

    def slide(self, n_first, n_last):
        tokens, n_first = self.tokens, min(n_first, len(self.kept))
        self.entries, self.kept = [], []
        self.extend(tokens[:n_first] + tokens[max(n_first, len(tokens) - n_last) :])

    def run(self):
        """In another regime, the kept tokens run alone at their positions."""
        if self.is_long != (self.extent > self.threshold):
            old = [self.entries[index] for index in self.kept]
            self.entries, self.kept, self.is_long = [], [], not self.is_long
            for entry in old:
                self._add(entry.token, entry.position)
        self.saw = self.saw or tuple(self.kept)

    @torch.no_grad()
    def logits(self, reference):
        self.run()
        entries = self.entries[: self.kept[-1] + 1]
        entries.append(entries[-1]._replace(sees=self.saw))  # its query, over the stored K/V
        # What was rewound is seen by none, and must not count towards the regime.
        positions = [min(entry.position, self.extent - 1) for entry in entries]
        mask = torch.zeros(len(entries), len(entries), dtype=torch.bool)
        for seen, entry in zip(mask, entries, strict=True):
            seen[list(entry.sees)] = True
        return reference(
            torch.tensor([[entry.token for entry in entries]]),
            position_ids=torch.tensor([positions]),
            attention_mask=mask[None, None],
            use_cache=False,
        ).logits[0, -1]

    def _add(self, token, position):
        self.kept.append(len(self.entries))
        self.entries.append(Entry(token, position, tuple(self.kept)))
