"""Finding full pages by the tokens that lead up to them."""

import hashlib
from collections.abc import Mapping, Sequence

from kvext.cache.row import FREED, Row
from kvext.cache.rows import Rows


def publish(rows: Rows, row: Row) -> None:
    """Enter the row's full pages in the index. Those that a prefill only passes through are left
    out, or the pool would grow to keep them."""
    if row.n_cached < (len(row.digests) + 1) * rows.page_size:  # as after most decode steps
        return
    firsts = [rows.first_kept(row, group, len(row.tokens)) for group in range(rows.n_groups)]
    for index in range(len(row.digests), min(row.n_cached, row.n_plain) // rows.page_size):
        digest = _digest(row, row.digests, rows.page_size)
        for group, first in enumerate(firsts):
            if index >= first and (page := row.pages[index * rows.n_groups + group]) != FREED:
                rows.pool.index(page, _key(digest, group))
        row.digests.append(digest)


def publish_windows(rows: Rows, row: Row) -> None:
    """For a row that has just borrowed a prefix, from whose end later ones are likely to go on."""
    for group, window in enumerate(rows.windows):
        for page, digest in zip(
            row.pages[group :: rows.n_groups] if window else (), row.digests, strict=False
        ):
            if page != FREED:
                rows.pool.index(page, _key(digest, group))


def publish_snapshots(rows: Rows, row: Row, snapshots: Mapping[int, Sequence[int]]) -> None:
    """Those that follow a page that the row has published."""
    for at, pages in snapshots.items():
        n_pages, n_more = divmod(at, rows.page_size)
        for index, page in enumerate(pages if not n_more and n_pages <= len(row.digests) else ()):
            rows.pool.index(page, _key(row.digests[n_pages - 1], rows.n_groups + index))


def _snapshot(rows: Rows, digest: bytes) -> list[int] | None:
    """The pages of the state there, which are none unless the model is recurrent."""
    pages = []
    for index in range(rows.snapshot_pages):
        if (page := rows.pool.find(_key(digest, rows.n_groups + index))) is None:
            return None
        pages.append(page)
    return pages


def adopt(rows: Rows, row: Row, owed: int) -> None:
    """Take from the index the longest run of the pages that the row lacks, from whose end it can
    go on. The token at `owed` must run in any case."""
    size, n_groups = rows.page_size, rows.n_groups
    if (n_own := row.n_cached // size) >= row.n_plain // size:
        return
    publish(rows, row)
    digests, found = row.digests[:], []
    # For each group, the page from which none is missing.
    whole_from = [
        row.pages[group : n_own * n_groups : n_groups].count(FREED) for group in range(n_groups)
    ]
    best = None
    for index in range(n_own, row.n_plain // size):
        digests.append(_digest(row, digests, size))
        pages = [rows.pool.find(_key(digests[-1], group)) for group in range(n_groups)]
        whole_from = [
            index + 1 if page is None else at for page, at in zip(pages, whole_from, strict=True)
        ]
        if any(at and not window for at, window in zip(whole_from, rows.windows, strict=True)):
            break
        found += [FREED if page is None else page for page in pages]
        start = min((index + 1) * size, owed)
        if rows.snapshot_pages and (index + 1) * size > owed:
            break
        snapshot = _snapshot(rows, digests[-1])
        if snapshot is not None and all(
            at * size <= max(start + 1 - w, 0)
            for at, w in zip(whole_from, rows.windows, strict=True)
        ):
            best = index + 1, start, whole_from, snapshot
    n_matched = (n_own + len(found) // n_groups) * size
    if rows.snapshot_pages and found and n_matched <= owed and not (best and best[1] == n_matched):
        row.add_resume_point(n_matched)  # prompts part here, so the next one is likely to as well
    if best is None:
        return
    n_pages, start, whole_from, snapshot = best
    del found[(n_pages - n_own) * n_groups :]
    rows.uncache(row, n_own * size)
    for group, at in enumerate(whole_from):
        rows.free_before(row, group, first := max(at, rows.first_kept(row, group, start)))
        for index in range(first - n_own):
            found[index * n_groups + group] = FREED
    rows.pool.share(found)
    row.pages.extend(found)
    row.n_cached, row.digests = n_pages * size, digests[:n_pages]
    if snapshot:
        rows.pool.share(snapshot)
        row.snapshots[row.n_cached] = snapshot


def _key(digest: bytes, number: int) -> bytes:
    """The groups are numbered first, then a snapshot's pages."""
    return digest + number.to_bytes(4)


def _digest(row: Row, before: list[bytes], page_size: int) -> bytes:
    """Of the page that follows those. It is cryptographic, because a match is taken on trust, and
    prompts may come from anyone."""
    start = len(before) * page_size
    tokens = row.tokens[start : start + page_size].tobytes()
    return hashlib.sha256((before[-1] if before else row.sharing_key) + tokens).digest()
