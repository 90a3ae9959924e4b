"""Finds the prefixes that the rows of one call have in common, so that each is computed once.

Unlike the prefix index, this also covers pages that are not full or not yet computed, and it works
when the index is turned off. It runs before every step of a scheduler, so it compares rows by
their pages' hashes, and never reads more than one page of their tokens.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvext.cache.geometry import Geometry
from kvext.cache.images import first_difference, overlapping
from kvext.cache.row import Row


class SharedPrefix(NamedTuple):
    """Leading tokens whose K/V a row takes from another row, as soon as that one has it."""

    source: Row
    n_tokens: int


def find_shared_prefixes(
    geometry: Geometry, first_wanted: Mapping[Row, int]
) -> dict[Row, SharedPrefix]:
    """Return a source for each row that can get a page or more from another of the rows.

    `first_wanted` has the rows, each with the first token whose logits are wanted. A row takes only
    from one that has more cached, or as much and comes earlier. So no rows wait for each other.
    """
    size = geometry.page_size
    # Only a row that lacks at least a page of K/V can gain from another.
    lagging = {row for row in first_wanted if len(row.tokens) - row.n_cached >= size}
    if not lagging or len(first_wanted) < 2:
        return {}
    by_sharing_key: dict[bytes, dict[Row, int]] = {}
    for row in _related_rows(first_wanted, lagging, size):
        if not row.is_loaded:  # A file's K/V must not reach the rows of other generators.
            by_sharing_key.setdefault(row.sharing_key, {})[row] = first_wanted[row]
    found: dict[Row, SharedPrefix] = {}
    for rows in by_sharing_key.values():
        found |= _choose_sources(geometry, rows, lagging)
    return found


def _choose_sources(
    geometry: Geometry, first_wanted: Mapping[Row, int], lagging: Collection[Row]
) -> dict[Row, SharedPrefix]:
    """Return the best source for those rows that are `lagging`. All rows have one sharing key."""
    size = geometry.page_size
    order = functools.cmp_to_key(functools.partial(_compare, size))
    # In these sorted lists, no row has more in common with a given row than its neighbours do.
    # They are kept apart, or a cached row that has freed the window could hide a useful source.
    cached = sorted((row for row in first_wanted if row not in lagging), key=order)
    computing: list[Row] = []
    found: dict[Row, SharedPrefix] = {}
    takers = [row for row in first_wanted if row in lagging]
    for row in sorted(takers, key=lambda row: -row.n_cached):
        place = bisect.bisect(cached, order(row), key=order)
        neighbours = cached[max(place - 1, 0) : place + 1]
        place = bisect.bisect(computing, order(row), key=order)
        neighbours += computing[max(place - 1, 0) : place + 1]
        computing.insert(place, row)
        usable = [
            _usable_prefix(geometry, row, first_wanted[row], source, found) for source in neighbours
        ]
        best = max(usable, key=lambda prefix: prefix.n_tokens, default=None)
        if best and best.n_tokens - row.n_cached >= size:
            found[row] = best
    return found


def _related_rows(rows: Collection[Row], lagging: Collection[Row], page_size: int) -> list[Row]:
    """Return the rows that have in common a page that one of them needs next.

    Mostly there are none, and this filter then saves the sorting.
    """
    for row in rows:
        row.hash_pages(page_size)
    next_pages = {row.n_cached // page_size for row in lagging}
    digests = {row: [row.digests[i] for i in next_pages if i < len(row.digests)] for row in rows}
    counts = Counter(digest for own in digests.values() for digest in own)
    needed = (row.digests[row.n_cached // page_size] for row in lagging)
    repeated = {digest for digest in needed if counts[digest] > 1}
    return [row for row in rows if not repeated.isdisjoint(digests[row])]


def _usable_prefix(
    geometry: Geometry, row: Row, first_wanted: int, source: Row, found: Mapping[Row, SharedPrefix]
) -> SharedPrefix:
    """Return the part of two rows' common prefix from which `row` can resume. It may be empty."""
    n_tokens = _n_common(geometry.page_size, row, source)
    n_tokens = min(n_tokens, source.n_shareable, row.n_shareable)
    if geometry.snapshot_pages:  # a snapshot is of no use to the tokens before it
        n_tokens = min(n_tokens, first_wanted)
    # Take it straight from the row that computes it, before that row's window has moved on.
    while source in found and found[source].n_tokens >= n_tokens:
        source = found[source].source
    if n_tokens - source.n_cached < geometry.page_size:  # the rest is not worth waiting for
        n_tokens = min(n_tokens, source.n_cached)
    if geometry.snapshot_pages and source.n_cached >= n_tokens:
        n_tokens = source.nearest_snapshot(n_tokens)
    if not geometry.can_run_from(source, min(n_tokens, first_wanted)):
        n_tokens = 0
    return SharedPrefix(source, n_tokens)


def _compare(page_size: int, a: Row, b: Row) -> int:
    """Order two rows by their tokens and images, as in a dictionary."""
    index = _n_common(page_size, a, b)
    left = _entry(a, index)
    right = _entry(b, index)
    return (left > right) - (left < right)


def _entry(row: Row, index: int) -> tuple[list[int], list[bytes]]:
    """Return the token at that index and its image's key, each in a list that may be empty."""
    keys = [span.key for span in overlapping(row.images, index, index + 1)]
    return row.tokens[index : index + 1].tolist(), keys


def _n_common(page_size: int, a: Row, b: Row) -> int:
    """Return how many leading tokens two hashed rows have in common."""
    pages = range(min(len(a.digests), len(b.digests)))
    count = page_size * bisect.bisect_left(pages, True, key=lambda i: a.digests[i] != b.digests[i])
    end = min(len(a.tokens), len(b.tokens), first_difference(a.images, b.images))
    while count < end and a.tokens[count] == b.tokens[count]:
        count += 1
    return count
