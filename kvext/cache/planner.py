"""The one rule: compare what rows have cached with what is wanted, and run the difference."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from kvext.cache import prefixes, snapshots
from kvext.cache.row import Row, common_prefix
from kvext.cache.rows import Rows
from kvext.cache.snapshots import Run
from kvext.cache.step import Segment, Step
from kvext.errors import CacheFullError

__all__ = ["Planner", "common_prefix"]


class Planner:
    def __init__(self, rows: Rows, regime_of: Callable[[int], int], reuses_prefixes: bool) -> None:
        self._rows = rows
        self._regime_of = regime_of  # from a row's extent
        self._reuses_prefixes = reuses_prefixes

    def steps(
        self,
        wanted: Mapping[Row, int],
        chunk_size: int,
        once: bool,
        between: Callable[[], None] = lambda: None,
    ) -> Iterator[Step]:
        """The steps that yield the logits of that many of each row's last tokens. A logit's target
        is its row's index in `wanted`, and a row's logits come in order. `once` stops after a step.

        A step's pages are reserved before it is yielded, and its K/V counts as cached only when
        the next one is asked for. `between` is called between two steps, while none is reserved.
        """
        # For each row with work left: its target, and the first token whose logits are still owed.
        waiting = {row: (i, len(row.tokens) - wanted[row]) for i, row in enumerate(wanted)}
        lenders = self._make_room({row: owed for row, (_, owed) in waiting.items()})
        lent: dict[Row, list[int]] = {}
        for lender, shared in lenders.values():
            lent.setdefault(lender, []).append(shared)
        while waiting:
            step, runs = Step(slots=[[] for _ in self._rows.windows]), {}
            for row, (target, owed) in list(waiting.items()):
                room = chunk_size - len(step.tokens)
                if room == 0:
                    break
                if row in lenders:
                    continue
                start = self._start(row, owed)
                end = min(len(row.tokens), start + room)
                self._rows.trim(row, start)  # a long append has no use for the old margin
                self._add(step, row, start, end)
                runs[row] = Run(start, end, [*lent.get(row, ()), len(row.tokens) - wanted[row] + 1])
                step.logit_index += range(len(step.tokens) - (end - owed), len(step.tokens))
                step.logit_targets += [target] * (end - owed)
                waiting[row] = target, max(owed, end)
                if end == len(row.tokens):
                    del waiting[row]
            is_recurrent = bool(self._rows.snapshot_pages)
            fresh = snapshots.reserve(self._rows, step, runs) if is_recurrent else {}
            yield step
            for row, run in runs.items():
                self._commit(row, run.end, fresh.get(row))
            self._borrow_what_is_ready(lenders)
            for row, run in runs.items():
                self._rows.trim(row, run.end)
                if is_recurrent:
                    snapshots.thin(self._rows, row, run)
            if once or not waiting:
                return
            between()
            if is_recurrent:  # spare snapshots may have to give way to the next step
                self._rows.make_room([row for row in waiting if row not in lenders], [])

    def _commit(self, row: Row, end: int, fresh: Mapping[int, Sequence[int]] | None) -> None:
        row.n_cached = max(row.n_cached, end)
        if fresh is not None:
            snapshots.commit(row, fresh, end)
        if self._reuses_prefixes:
            prefixes.publish(self._rows, row)
            if fresh:
                prefixes.publish_snapshots(self._rows, row, fresh)

    def _start(self, row: Row, owed: int) -> int:
        """The first token to run. A cached one runs again if its logits are wanted, or it follows
        the nearest snapshot. All do if it would attend to pages that a window has freed."""
        start = min(row.n_cached, owed)
        if self._rows.snapshot_pages:
            start = snapshots.nearest(row, start)
        if not self._rows.can_run_from(row, start):
            self._rows.uncache(row, 0)
            return 0
        return start

    def _make_room(self, rows: Mapping[Row, int]) -> dict[Row, tuple[Row, int]]:
        """Share what can be shared, and refuse what cannot fit before it is computed. K/V of the
        wrong regime gives way to its replacement, but only once that is known to fit.
        `rows` has each one's first token whose logits are owed."""
        self._rows.collect()
        stale = {r: self._rows.fork(r) for r in rows if r.regime != self._regime_of(r.extent)}
        for row in stale:
            self._rows.uncache(row, 0)
            row.regime = self._regime_of(row.extent)
        for row, owed in rows.items():
            self._start(row, owed)
            if self._reuses_prefixes:
                prefixes.adopt(self._rows, row, owed)
        lenders = self._find_lenders(rows)
        self._borrow_what_is_ready(lenders)
        try:
            borrowed = {row: shared for row, (_, shared) in lenders.items()}
            self._rows.make_room(
                [row for row in rows if row not in lenders], list(stale.values()), borrowed
            )
        except CacheFullError:
            for row, old in stale.items():
                self._rows.share_prefix(row, old, old.n_cached)
                self._rows.uncache(old, 0)
            raise
        return lenders

    def _find_lenders(self, rows: Mapping[Row, int]) -> dict[Row, tuple[Row, int]]:
        """Among rows that lack a page or more: who can wait for another to compute a prefix."""
        size = self._rows.page_size
        behind = [row for row in rows if len(row.tokens) - row.n_cached >= size]
        if len(behind) < 2:
            return {}
        # Once sorted, no earlier row shares more with a row than its neighbour does.
        behind.sort(key=lambda row: (row.sharing_key, row.tokens.tobytes()))
        lenders: dict[Row, tuple[Row, int]] = {}
        for lender, row in itertools.pairwise(behind):
            shared = common_prefix(lender.tokens, row.tokens)
            shared = min(shared, lender.n_before_gaps, row.n_before_gaps)
            if self._rows.snapshot_pages:  # a state is of no use to tokens before it
                shared = min(shared, rows[row])
            if lender.sharing_key != row.sharing_key or shared - row.n_cached < size:
                continue
            # Straight from the row that computes it, before that one's window has moved on.
            while lender in lenders and lenders[lender][1] >= shared:
                lender = lenders[lender][0]
            if self._rows.can_run_from(lender, shared):
                lenders[row] = lender, shared
        return lenders

    def _borrow_what_is_ready(self, lenders: dict[Row, tuple[Row, int]]) -> None:
        for row, (lender, shared) in list(lenders.items()):
            if lender.n_cached >= shared:
                self._rows.share_prefix(row, lender, shared)
                del lenders[row]
                if self._reuses_prefixes:
                    prefixes.publish_windows(self._rows, row)

    def _add(self, step: Step, row: Row, start: int, end: int) -> None:
        first, written = len(step.tokens), range(min(row.n_cached, end), end)
        if end > row.n_cached:
            self._rows.reserve(row, end)
        indices = range(start, end)
        row.n_computed += len(indices)
        row.n_reused = min(row.n_reused, start)
        step.tokens += row.tokens[start:end]
        step.positions += row.positions(start, end)
        step.regimes += [row.regime] * len(indices)
        for group, slots in enumerate(step.slots):
            slots += [-1] * (written.start - start) + self._rows.slots(row.pages, group, written)
        step.adapters += [row.adapter] * len(indices)
        step.rows += [len(step.segments)] * len(indices)
        step.kv_lens += range(start + 1, end + 1)
        step.segments.append(Segment(first, len(indices), end))
        step.page_tables.append(row.pages)
        if row.embeddings:
            for at in row.embeddings.keys() & indices:
                step.embeddings[first + at - start] = row.embeddings[at]
