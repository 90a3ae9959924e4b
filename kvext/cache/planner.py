"""The cache's one rule: compare what rows have cached with what is wanted, and run the rest."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from kvext.cache import allocation, image_steps, snapshots
from kvext.cache.prefix_sharing import SharedPrefix, find_shared_prefixes
from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.cache.snapshots import Run
from kvext.cache.step import Ancestry, Segment, Step
from kvext.errors import CacheFullError


class Planner:
    """Plans the forward passes that compute some rows' logits, and reserves their pages.

    `regime_of` gives the rope regime for a row's extent. `reuses_prefixes` turns the prefix index
    on; the rows of one call share their common prefixes even without it.
    """

    def __init__(self, rows: Rows, regime_of: Callable[[int], int], reuses_prefixes: bool) -> None:
        self._rows = rows
        self._geometry = rows.geometry
        self._regime_of = regime_of
        self._reuses_prefixes = reuses_prefixes

    def steps(
        self,
        wanted: Mapping[Row, int],
        chunk_size: int,
        once: bool,
        between: Callable[[], None] = lambda: None,
    ) -> Iterator[Step]:
        """Yield the steps that compute the logits of each row's last `wanted[row]` tokens.

        A logit's target is its row's index in `wanted`, and a row's logits come in order. With
        `once`, only the first step is yielded. A step has more than `chunk_size` tokens only to
        finish an image whose tokens see each other.

        A step's pages are reserved before it is yielded, and its K/V counts as cached only when
        the next one is asked for. `between` is called between two steps, while none is reserved.
        """
        targets = {row: index for index, row in enumerate(wanted)}
        # For each row with work left: the first token whose logits are still wanted.
        first_wanted = {row: len(row.tokens) - count for row, count in wanted.items()}
        waiting = self._make_room(first_wanted)
        shared_lengths: dict[Row, list[int]] = {}
        for source, n_tokens in waiting.values():
            shared_lengths.setdefault(source, []).append(n_tokens)
        is_recurrent = self._geometry.snapshot_pages > 0

        while first_wanted:
            step = Step(self._geometry.n_groups)
            ends = {}
            runs = {}  # only a recurrent model needs these
            for row, first in list(first_wanted.items()):
                room = chunk_size - len(step.tokens)
                if room <= 0:
                    break
                if row in waiting:
                    continue
                start = self._start(row, first)
                end = min(len(row.tokens), start + room)
                if row.images:
                    end = image_steps.end_of_run(row, start, end)
                self._add(step, row, start, end)
                ends[row] = end
                if is_recurrent:
                    draft_start = min(len(row.tokens) - wanted[row] + 1, row.n_before_tree)
                    runs[row] = Run(start, end, [*shared_lengths.get(row, ()), draft_start])
                if end > first:
                    step.logit_index += range(len(step.tokens) - end + first, len(step.tokens))
                    step.logit_targets += [targets[row]] * (end - first)
                if end == len(row.tokens):
                    del first_wanted[row]
                else:
                    first_wanted[row] = max(first, end)
            new_snapshots = snapshots.reserve(self._rows, step, runs) if is_recurrent else {}

            yield step

            for row, end in ends.items():
                self._commit(row, end, new_snapshots.get(row))
            if waiting:
                self._share_ready_prefixes(waiting)
            if self._geometry.windowed_groups:
                for row, end in ends.items():
                    allocation.free_before_windows(self._rows, row, end)
            for row, run in runs.items():
                snapshots.free_unwanted(self._rows, row, run)
            if once or not first_wanted:
                return
            between()
            if is_recurrent:  # spare snapshots may have to make room for the next step
                running = [row for row in first_wanted if row not in waiting]
                allocation.make_room(self._rows, running, replaced=[])

    def _make_room(self, first_wanted: Mapping[Row, int]) -> dict[Row, SharedPrefix]:
        """Reuse all K/V that can be reused, and refuse the rest now if it cannot fit.

        Return the rows that wait for another row to compute a prefix. K/V of the wrong rope regime
        is dropped, but only once its replacement is known to fit.
        """
        rows = self._rows
        stale = {}  # for each row that changes its regime: a fork that holds the old K/V
        for row in first_wanted:
            regime = self._regime_of(row.extent)
            if row.regime != regime:
                stale[row] = rows.fork(row)
                rows.pause(row)
                row.regime = regime
        try:
            waiting = self._reuse_prefixes(first_wanted)
            running = [row for row in first_wanted if row not in waiting]
            n_more = self._n_after_waits(waiting) if waiting else 0
            allocation.make_room(rows, running, list(stale.values()), n_more)
        except CacheFullError:
            for row, old in stale.items():
                rows.share_prefix(row, old, old.n_cached)
                rows.pause(old)
            raise
        return waiting

    def _n_after_waits(self, waiting: Mapping[Row, SharedPrefix]) -> int:
        """Return how many pages the waiting rows need beyond the prefixes that they will share."""
        geometry = self._geometry
        count = len(waiting) * geometry.snapshot_pages
        for row, prefix in waiting.items():
            count += max(geometry.n_missing(row) - geometry.entries_for(prefix.n_tokens), 0)
        return count

    def _reuse_prefixes(self, first_wanted: Mapping[Row, int]) -> dict[Row, SharedPrefix]:
        """Give the rows K/V from the index and from each other. Return those that must wait.

        A scheduler passes the same waiting prompts at each step. So a row searches the index when
        it has changed, and after that only when the index has gained a page that it lacks.
        """
        index = self._rows.index
        for row, first in first_wanted.items():
            self._rows.swap_in(row)
            if self._geometry.windowed_groups:
                self._start(row, first)  # This drops K/V from which the row cannot resume.
            if self._reuses_prefixes and index.is_unsearched(row):
                self._search_index(row, first)
        waiting = find_shared_prefixes(self._geometry, first_wanted)
        for row, first in first_wanted.items():
            if row.missed_key and row not in waiting and index.has_gained(row):
                self._search_index(row, first)
        if waiting:
            self._share_ready_prefixes(waiting)
        return waiting

    def _search_index(self, row: Row, first_wanted: int) -> None:
        self._rows.index.publish(row)
        if match := self._rows.index.find(row, first_wanted):
            allocation.attach(self._rows, row, match)

    def _share_ready_prefixes(self, waiting: dict[Row, SharedPrefix]) -> None:
        """Give each waiting row its prefix if the source has it, and take it out of `waiting`."""
        for row, (source, n_tokens) in list(waiting.items()):
            if source.n_cached >= n_tokens:
                self._rows.share_prefix(row, source, n_tokens)
                del waiting[row]
                self._rows.index.publish_windows(row)

    def _start(self, row: Row, first_wanted: int) -> int:
        """Return the first token to run.

        A cached token runs again if its logits are wanted, or if it follows the nearest snapshot.
        If that token attends to pages that a window has freed, the row loses all its K/V.
        """
        start = min(row.n_cached, first_wanted)
        if self._geometry.snapshot_pages:
            start = row.nearest_snapshot(start)
        if self._geometry.windowed_groups and not self._geometry.can_run_from(row, start):
            self._rows.pause(row)
            return 0
        return start

    def _add(self, step: Step, row: Row, start: int, end: int) -> None:
        """Add the row's tokens from `start` to `end` to the step, and reserve their slots."""
        if self._geometry.windowed_groups:
            # A long append has no use for the margin that the row kept before its windows.
            allocation.free_before_windows(self._rows, row, start)
        if end > row.n_cached:
            allocation.reserve(self._rows, row, end)
        row.n_reused = min(row.n_reused, start)
        offset = len(step.tokens)
        count = end - start
        written = range(min(row.n_cached, end), end)
        step.tokens += row.tokens[start:end]
        step.positions += row.positions(start, end)
        step.regimes += [row.regime] * count
        for group, slots in enumerate(step.slots):
            slots += [-1] * (written.start - start)
            slots += self._geometry.slots(row.pages, group, written)
        step.adapters += [row.adapter] * count
        step.rows += [len(step.segments)] * count
        step.kv_lens += range(start + 1, end + 1)
        step.segments.append(Segment(offset, count, end))
        step.segment_rows.append(row)
        step.page_tables.append(row.pages)
        if row.embeddings:
            for index in row.embeddings.keys() & range(start, end):
                step.embeddings[offset + index - start] = row.embeddings[index]
        if row.images:
            image_steps.add_images(step, row, start, end)
        if row.tree and not row.tree.is_chain:
            first_node = row.n_before_tree
            for index in range(max(start, first_node), end):
                seen = row.tree.seen[index - first_node]
                step.ancestries[offset + index - start] = Ancestry(first_node, seen)

    def _commit(
        self, row: Row, end: int, new_snapshots: Mapping[int, Sequence[int]] | None
    ) -> None:
        """Count the row's tokens up to `end` as cached, now that the step has run."""
        row.n_cached = max(row.n_cached, end)
        if self._reuses_prefixes:
            self._rows.index.publish(row)
        if new_snapshots is not None:
            snapshots.commit(row, new_snapshots, end)
            self._rows.index.publish_snapshots(row, new_snapshots)
