"""Decides which snapshots of a recurrent state a row keeps.

A recurrent state cannot be cut back, so a row resumes from its nearest snapshot and runs the tokens
after it again. A row needs only the snapshot after its last token. The others are spares, which
make rewinds cheap, and all of them are dropped when the pool is full. Spares at regular intervals
are made only while the pool is under half full.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.cache.step import Step

# A row keeps snapshots at its last few multiples of the spacing, of twice the spacing, and so on.
_SPACING = 256
_N_MULTIPLES = 3


class Run(NamedTuple):
    """The tokens of one row that a step runs."""

    start: int
    end: int
    # The lengths from which another row will continue, or this one if its draft is rejected.
    branch_points: Collection[int]


def reserve(rows: Rows, step: Step, runs: Mapping[Row, Run]) -> dict[Row, dict[int, Sequence[int]]]:
    """Add to the step the snapshots that it reads and writes, and return the new ones to commit."""
    # Every row gets the snapshot that it needs before any row gets a spare.
    new: dict[Row, dict[int, Sequence[int]]] = {row: {} for row in runs}
    for row, run in runs.items():
        if run.end not in row.snapshots:
            new[row][run.end] = rows.pool.take(rows.snapshot_pages)
    for (row, run), segment in zip(runs.items(), step.segments, strict=True):
        if run.start:
            step.sources.append(len(step.snapshots))
            step.snapshots.append(row.snapshots[run.start])
        else:
            step.sources.append(-1)
        if run.end - run.start > 1:
            new[row] |= _take_spares(rows, row, run)
        for length, pages in new[row].items():
            step.targets[segment.first + length - run.start - 1] = len(step.snapshots)
            step.snapshots.append(pages)
    return new


def commit(row: Row, new: Mapping[int, Sequence[int]], end: int) -> None:
    """Give the row the snapshots that a step has written."""
    row.snapshots.update(new)
    row.snapshots[end] = row.snapshots.pop(end)  # `free_spares` keeps the one that was added last


def free_unwanted(rows: Rows, row: Row, run: Run) -> None:
    """Free the snapshots that are no longer worth keeping.

    Also drop them from the prefix index, unless another row is likely to resume there. Otherwise
    decoding would leave a snapshot in the index for every page.
    """
    kept = _worth_keeping(rows, row) | {run.end, max(row.snapshots)}
    # The nearest one stands in for a branch point whose own snapshot found no room.
    kept.update(row.nearest_snapshot(length) for length in run.branch_points)
    for length in row.snapshots.keys() - kept:
        is_at_resume_point = any(0 <= at - length < rows.page_size for at in row.resume_points)
        is_reusable = is_at_resume_point or length % _SPACING == 0
        rows.pool.release(row.snapshots.pop(length), stay_indexed=is_reusable)


def free_spares(rows: Rows) -> None:
    """Leave each row its furthest snapshot, and the last one written, from which it resumes."""
    for row in rows.live():
        older = set(list(row.snapshots)[:-1])
        furthest = max(row.snapshots, default=0)
        for length in sorted(older - {furthest}):
            rows.pool.release(row.snapshots.pop(length))


def _take_spares(rows: Rows, row: Row, run: Run) -> dict[int, Sequence[int]]:
    """Take pages for the spare snapshots within a run, as far as the pool has room."""
    pool = rows.pool
    lengths = _worth_keeping(rows, row).union(run.branch_points) - row.snapshots.keys()
    spares: dict[int, Sequence[int]] = {}
    # Branch points come first, and then the lengths that are nearest to the row's end.
    for length in sorted(lengths, key=lambda length: (length not in run.branch_points, -length)):
        is_likely_used = (
            length in run.branch_points
            or length in row.resume_points
            or length >= len(row.tokens) - rows.page_size
        )
        most_used = pool.capacity if is_likely_used else pool.capacity // 2
        if run.start < length < run.end and pool.n_used + rows.snapshot_pages <= most_used:
            spares[length] = pool.take(rows.snapshot_pages)
    return spares


def _worth_keeping(rows: Rows, row: Row) -> set[int]:
    """Return the lengths at which the row should have a snapshot.

    They are its resume points, its last token, the start of its last page (which other rows can
    find in the index), and multiples of the spacing that get sparser towards the row's start.
    """
    last = len(row.tokens) - 1
    lengths = {*row.resume_points, last, last // rows.page_size * rows.page_size}
    spacing = _SPACING
    while spacing < len(row.tokens):
        lengths.update(range(0, len(row.tokens), spacing)[-_N_MULTIPLES:])
        spacing *= 2
    return lengths
