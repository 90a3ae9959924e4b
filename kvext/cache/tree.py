"""A tree of drafted tokens, each of which sees the row and its own ancestors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

ROOT = -1  # the parent of a node that directly follows the row's last token
MOST_NODES = 256


@dataclass(frozen=True)
class Tree:
    """Holds the nodes in depth-first order, so that a node's descendants directly follow it.

    No two children of one parent have the same token. So tokens lead along at most one branch.
    """

    tokens: tuple[int, ...]
    parents: tuple[int, ...]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)))

    @classmethod
    def arranged(cls, tokens: Sequence[int], parents: Sequence[int]) -> tuple["Tree", list[int]]:
        """Return the tree of nodes that are given parents first, and the index of each in it.

        Nodes that have the same tokens all the way from the root become one.
        """
        children: dict[int, dict[int, int]] = {ROOT: {}}  # by parent, and then by token
        first_equal = {ROOT: ROOT}
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            first_equal[node] = children[first_equal[parent]].setdefault(token, node)
            children[node] = {}
        order = []
        unvisited = list(reversed(children[ROOT].values()))
        while unvisited:
            order.append(unvisited.pop())
            unvisited += reversed(children[order[-1]].values())
        index = {node: place for place, node in enumerate(order)} | {ROOT: ROOT}
        tree = cls(
            tuple(tokens[node] for node in order),
            tuple(index[first_equal[parents[node]]] for node in order),
        )
        return tree, [index[first_equal[node]] for node in range(len(tokens))]

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def is_chain(self) -> bool:
        return self.parents == tuple(range(ROOT, len(self) - 1))

    @cached_property
    def seen(self) -> list[int]:
        """For each node, a number in which bit j is set if node j is that node or its ancestor."""
        seen: list[int] = []
        for node, parent in enumerate(self.parents):
            seen.append(1 << node | (0 if parent == ROOT else seen[parent]))
        return seen

    @cached_property
    def depths(self) -> list[int]:
        """For each node, how many ancestors it has."""
        return [bits.bit_count() - 1 for bits in self.seen]

    @property
    def height(self) -> int:
        """The number of nodes in the longest branch."""
        return max(self.depths, default=-1) + 1

    def path_of(self, tokens: Sequence[int]) -> list[int]:
        """Return the nodes along which the tokens go, until one of them leaves the tree."""
        path: list[int] = []
        last = ROOT
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if len(path) == len(tokens):
                break
            if parent == last and token == tokens[len(path)]:
                path.append(node)
                last = node
        return path

    def descendants(self, node: int) -> range:
        later = range(node + 1, len(self))
        end = next((other for other in later if self.parents[other] < node), len(self))
        return range(node + 1, end)

    def with_ancestors(self, nodes: Sequence[int]) -> list[int]:
        """Return those nodes and all their ancestors, in order."""
        bits = 0
        for node in nodes:
            bits |= self.seen[node]
        return [node for node in range(len(self)) if bits >> node & 1]

    def branches(self) -> list[list[int]]:
        """Return the nodes from the root down to each leaf."""
        leaves = sorted(set(range(len(self))).difference(self.parents))
        return [self.with_ancestors([leaf]) for leaf in leaves]

    def select(self, nodes: Sequence[int]) -> "Tree":
        """Return the tree of those ascending nodes. One whose parent is left out gets the root."""
        index = {node: place for place, node in enumerate(nodes)}
        return Tree(
            tuple(self.tokens[node] for node in nodes),
            tuple(index.get(self.parents[node], ROOT) for node in nodes),
        )
