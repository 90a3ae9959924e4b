"""The logits that were computed ahead of need, along each branch of a draft."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvext.cache.row import Row
from kvext.cache.tree import ROOT, Tree
from kvext.runtime.logits import RowLogits


class DraftLogits(NamedTuple):
    """Holds the logits that follow one token, and those of each token that was drafted after it.

    It never changes once it is built, so forks share it.
    """

    logits: RowLogits
    children: dict[int, "DraftLogits"]  # by token
    # For a node beyond the rope threshold of a sequence that has not crossed it: the row that has
    # the node's K/V, and all K/V before it, in the long regime.
    long_row: Row | None = None

    @classmethod
    def of(cls, root: RowLogits, tree: Tree, nodes: Iterable["DraftLogits"]) -> "DraftLogits":
        """Link each of `nodes` to its parent, and return the root.

        `nodes` is in the tree's order, and may stop before the tree's end.
        """
        linked = {ROOT: cls(root, {})}
        for index, node in enumerate(nodes):
            linked[tree.parents[index]].children[tree.tokens[index]] = node
            linked[index] = node
        return linked[ROOT]

    def after(self, tokens: Sequence[int]) -> "DraftLogits | None":
        """Return the node to which the tokens lead, or None if they leave the draft."""
        node = self
        for token in tokens:
            if token not in node.children:
                return None
            node = node.children[token]
        return node
