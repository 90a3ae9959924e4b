"""Verifies a caller's tree of drafts, and leaves it on the sequence for later tokens to follow."""

import numpy as np
import torch

from kvext.cache.row import Row, common_prefix
from kvext.cache.tree import MOST_NODES, ROOT, Tree
from kvext.cache.tree_edits import set_tree
from kvext.checks import as_array
from kvext.errors import InputError
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Chunking, Runtime
from kvext.search.draft_logits import DraftLogits
from kvext.search.sequence import Sequence


def checked_parents(parents: object, n_nodes: int) -> list[int]:
    """Return the parents of a tree that has `n_nodes` tokens."""
    if n_nodes > MOST_NODES:
        raise InputError(f"tokens holds {n_nodes} ids, but a tree has at most {MOST_NODES} nodes")
    array = as_array("parents", parents)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"parents must hold integers of up to 64 bits, not {array.dtype}")
    if array.shape != (n_nodes,):
        raise InputError(
            f"parents has shape {list(array.shape)}, but must be [{n_nodes}]: one for each token"
        )
    checked: list[int] = array.tolist()
    for node, parent in enumerate(checked):
        if not ROOT <= parent < node:
            raise InputError(
                f"parents[{node}] is {parent}, but must be the index of an earlier node, "
                f"or {ROOT} for the row's last token"
            )
    return checked


def tree_logits(
    runtime: Runtime, sequence: Sequence, tokens: list[int], parents: list[int], chunking: Chunking
) -> Logits:
    """Return the logits that follow each node, [n_nodes, vocab_size], and keep the tree."""
    tree, indices = Tree.arranged(tokens, parents)
    if not tree:
        sequence.drop_draft()
        return np.empty((0, runtime.architecture.vocab_size), np.float32)
    if sequence.extent + tree.height > runtime.rows.n_positions:
        raise InputError(
            f"parents gives a branch of {tree.height} tokens after {sequence.extent}, "
            f"but the model's context holds {runtime.rows.n_positions}"
        )
    nodes = _verify(runtime, sequence, tree, chunking)
    stored = [torch.as_tensor(nodes[index].logits.stored) for index in indices]
    return torch.stack(stored).cpu().numpy()


def _verify(
    runtime: Runtime, sequence: Sequence, tree: Tree, chunking: Chunking
) -> list[DraftLogits]:
    """Give the sequence the tree as its draft, and return the nodes.

    A node beyond the rope threshold needs all K/V before it in the long regime. So those nodes run
    with their ancestors on a fork, and the sequence keeps its own K/V.
    """
    known = sequence.logits or sequence.logits_from_draft()
    sequence.drop_draft()
    regime_of = runtime.architecture.rope.regime_of
    extent = sequence.extent
    crosses = [regime_of(extent + depth + 1) != regime_of(extent) for depth in tree.depths]
    near = [node for node in range(len(tree)) if not crosses[node]]
    far = [node for node in range(len(tree)) if crosses[node]]

    # The sequence's last token joins the pass if it has no logits yet, as after a step.
    found = _run(runtime, sequence.row, tree, near if known else [ROOT, *near], chunking)
    nodes = {node: DraftLogits(found[node], {}) for node in near}
    root = known or found[ROOT]
    if far:
        long_row = sequence.fork().row
        found = _run(runtime, long_row, tree, tree.with_ancestors(far), chunking)
        nodes |= {node: DraftLogits(found[node], {}, long_row) for node in far}
    in_order = [nodes[node] for node in range(len(tree))]
    sequence.draft = DraftLogits.of(root, tree, in_order)
    return in_order


def _run(
    runtime: Runtime, row: Row, tree: Tree, wanted: list[int], chunking: Chunking
) -> dict[int, RowLogits]:
    """Put the wanted nodes on the row, and return their logits. The first may be the root."""
    found: dict[int, RowLogits] = {}
    previous: list[int] = []
    for nodes in _passes(runtime, tree, [node for node in wanted if node != ROOT]):
        set_tree(runtime.rows, row, tree.select(nodes), common_prefix(previous, nodes))
        new = [node for node in wanted if node not in found and (node == ROOT or node in nodes)]
        if new:
            found.update(zip(new, runtime.logits({row: len(new)}, chunking)[row], strict=True))
        previous = nodes
    return found


def _passes(runtime: Runtime, tree: Tree, nodes: list[int]) -> list[list[int]]:
    """Return the nodes that are on the row in each pass.

    A recurrent state cannot branch within a pass, so there each branch has its own. The first
    branch goes last, because it stays on the row, and callers list their best guess first.
    """
    if not runtime.rows.snapshot_pages or not nodes:
        return [nodes]
    branches = tree.select(nodes).branches()
    return [[nodes[index] for index in branch] for branch in reversed(branches)]
