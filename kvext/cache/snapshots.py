"""Which snapshots of a recurrent state a row keeps.

The state cannot be cut back, so a row goes on from its nearest snapshot and runs the tail. It
needs only the one after its last token. The others make rewinds cheap, and are spare: all give way
once the pool is full, and those that only distance keeps are made only while it is under half full.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.cache.step import Step

_SPACING = 256  # the least between two snapshots that only distance keeps
_REACH = 3  # a multiple of some spacing is kept until the row's end is this many of it further on


class Run(NamedTuple):
    """The tokens of a row that a step runs."""

    start: int
    end: int
    stops: Collection[int]  # where another row, or a rejected draft, will go on from


def nearest(row: Row, start: int) -> int:
    return max((at for at in row.snapshots if at <= start), default=0)


def reserve(rows: Rows, step: Step, runs: Mapping[Row, Run]) -> dict[Row, dict[int, Sequence[int]]]:
    """Adds to the step what it reads and writes. Returns the new snapshots, still to commit."""
    pool, size = rows.pool, rows.snapshot_pages
    fresh: dict[Row, dict[int, Sequence[int]]] = {
        row: {} if run.end in row.snapshots else {run.end: pool.take(size)}
        for row, run in runs.items()
    }
    for (row, (start, end, stops)), segment in zip(runs.items(), step.segments, strict=True):
        step.sources.append(len(step.snapshots) if start else -1)
        step.snapshots += [row.snapshots[start]] if start else []
        spare = (
            _worth_keeping(rows, row).union(stops) - row.snapshots.keys() if end - start > 1 else ()
        )
        for at in sorted(spare, key=lambda at: (at not in stops, -at)):
            is_near = (
                at in stops or at in row.resume_points or at >= len(row.tokens) - rows.page_size
            )
            if start < at < end and (pool.n_used + size) * (1 if is_near else 2) <= pool.capacity:
                fresh[row][at] = pool.take(size)
        for at, pages in fresh[row].items():
            step.targets[segment.first + at - start - 1] = len(step.snapshots)
            step.snapshots.append(pages)
    return fresh


def commit(row: Row, fresh: Mapping[int, Sequence[int]], end: int) -> None:
    row.snapshots.update(fresh)
    row.snapshots[end] = row.snapshots.pop(end)  # last, where a full pool leaves it


def thin(rows: Rows, row: Row, run: Run) -> None:
    """One that was only passed through leaves the index too, or decoding would fill that."""
    kept = _worth_keeping(rows, row).union([run.end, max(row.snapshots)])
    kept.update(nearest(row, stop) for stop in run.stops)  # if there was no room for it
    for at in row.snapshots.keys() - kept:
        is_reusable = at % _SPACING == 0 or any(
            0 <= m - at < rows.page_size for m in row.resume_points
        )
        rows.pool.release(row.snapshots.pop(at), is_reusable)


def _worth_keeping(rows: Rows, row: Row) -> set[int]:
    """Its marks; its last token; the start of its last page, which other rows can find; and ever
    fewer behind."""
    length, spacing = len(row.tokens), _SPACING
    found = {*row.resume_points, length - 1, (length - 1) // rows.page_size * rows.page_size}
    while spacing < length:
        found.update(range(0, length, spacing)[-_REACH:])
        spacing *= 2
    return found
