"""Puts a tree of drafts at a row's end, and gathers the branch that the row then takes.

The nodes are the row's last tokens, and their K/V lies in the slots that follow the row's own. A
node was computed at the position of its depth and saw only its ancestors. So its K/V is already
that of the token which it drafts, and only has to move to that token's slot.
"""

import bisect
from array import array
from collections.abc import Sequence

from kvext.cache import allocation
from kvext.cache.row import Row, common_prefix
from kvext.cache.rows import Rows
from kvext.cache.tree import Tree
from kvext.errors import CacheFullError


def set_tree(rows: Rows, row: Row, tree: Tree, n_same: int = 0) -> None:
    """Replace the row's tree. The first `n_same` nodes are the old tree's, and keep their K/V."""
    if row.tree:
        rows.truncate(row, row.n_before_tree + n_same)
    new_tokens = array("i", tree.tokens[n_same:])
    row.tree = tree or None
    row.tokens += new_tokens


def follow(rows: Rows, row: Row, tokens: Sequence[int]) -> int:
    """Make the nodes along which `tokens` go the row's own tokens, and return how many there are.

    If all the tokens are among them, the nodes below the last are the row's new tree. All other
    nodes are dropped.
    """
    tree = row.tree
    if not tree or not tokens:
        return 0
    start = row.n_before_tree
    path = tree.path_of(tokens)
    below = tree.descendants(path[-1]) if len(path) == len(tokens) else range(0)
    kept = [*path, *below]
    rest = tree.select(below) or None
    if len(kept) == len(tree):  # as along a chain
        row.tree = rest
        return len(path)
    n_in_place = common_prefix(kept, range(len(kept)))
    new_tokens = row.tokens[:start] + array("i", [tree.tokens[node] for node in kept])
    n_cached = _gather(rows, row, [start + node for node in kept[n_in_place:]], start + n_in_place)
    row.tokens = new_tokens
    row.tree = rest
    row.n_cached = n_cached
    rows.uncache(row, n_cached)
    return len(path)


def _gather(rows: Rows, row: Row, indices: list[int], first: int) -> int:
    """Move the K/V of the nodes at `indices` to the slots from `first` on. Return where it ends.

    The row stops claiming those slots, in case the move is cut short. If the pool has no room to
    copy the pages that a fork shares, nothing moves, and the planner computes the nodes again.
    """
    sources = indices[: bisect.bisect_left(indices, row.n_cached)]
    targets = range(first, first + len(sources))
    if not sources or not _could_make_writable(rows, row, targets):
        rows.uncache(row, first)
        return row.n_cached
    row.n_cached = first
    del row.digests[first // rows.page_size :]
    for group in range(rows.n_groups):
        source_slots = rows.geometry.slots(row.pages, group, sources)
        target_slots = rows.geometry.slots(row.pages, group, targets)
        rows.pool.store.move_slots(group, source_slots, target_slots)
    return targets.stop


def _could_make_writable(rows: Rows, row: Row, indices: range) -> bool:
    rows.collect()  # so that the pages of rows that are gone do not count as shared
    try:
        rows.swap_in(row)
        allocation.make_writable(rows, row, indices)
    except CacheFullError:
        return False
    return True
