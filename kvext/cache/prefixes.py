"""Finding full pages by the tokens that lead up to them."""

import hashlib

from kvext.cache.row import Row
from kvext.cache.rows import Rows


def publish(rows: Rows, row: Row) -> None:
    """Enter the row's full pages in the index."""
    if row.n_cached < (len(row.digests) + 1) * rows.page_size:  # as after most decode steps
        return
    for page in row.pages[len(row.digests) : min(row.n_cached, row.n_plain) // rows.page_size]:
        digest = _next_digest(row, rows.page_size)
        rows.pool.index(page, digest)
        row.digests.append(digest)


def adopt(rows: Rows, row: Row) -> None:
    """Take from the index as many as it has of the pages that the row lacks."""
    size = rows.page_size
    for index in range(row.n_cached // size, row.n_plain // size):
        publish(rows, row)
        if (page := rows.pool.find(_next_digest(row, size))) is None:
            return
        rows.uncache(row, index * size)
        rows.pool.share([page])
        row.pages.append(page)
        row.n_cached += size


def _next_digest(row: Row, page_size: int) -> bytes:
    """Cryptographic, because a match is taken on trust, and prompts may come from anyone."""
    before = row.digests[-1] if row.digests else row.sharing_key
    start = len(row.digests) * page_size
    return hashlib.sha256(before + row.tokens[start : start + page_size].tobytes()).digest()
