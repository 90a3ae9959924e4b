"""Gives float32 to layers whose K/V has outgrown float16, in a pool that is in use."""

from collections.abc import Collection

from kvext.cache.pool import held
from kvext.cache.rows import Rows
from kvext.errors import CacheFullError
from kvext.runtime.storage import PageStorage


def widen(rows: Rows, storage: PageStorage, layers: Collection[int]) -> None:
    """Give those float16 layers float32 pages, within the bytes that the pool may take.

    Rows lose their K/V, which the planner computes again. A compacted row could not, so its K/V is
    converted. If that would no longer fit, raise `CacheFullError` and change nothing.
    """
    pool = rows.pool
    page_bytes = storage.page_bytes_if_widened(layers)
    allowed_bytes = pool.capacity * storage.page_bytes
    capacity = allowed_bytes // page_bytes
    compacted = {page for row in rows.irreplaceable() if row.gaps for page in held(row.pages)}
    n_needed = max(len(compacted), rows.n_groups + 2 * rows.snapshot_pages)
    if capacity < n_needed:
        raise CacheFullError(
            f"layer {min(layers)} has K/V beyond the range of float16. With float32 there, the "
            f"cache needs {n_needed * page_bytes} bytes, but may take {allowed_bytes}: "
            "close compacted generators, or load the model with a larger max_cache_bytes"
        )
    rows.vacate()
    most_idle = pool.most_idle * storage.page_bytes // page_bytes
    # The limits go first. If Ctrl-C strikes before the pages grow, they are merely too low.
    pool.capacity = capacity
    pool.most_idle = most_idle
    storage.widen(layers)
