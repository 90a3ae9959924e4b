"""Trees of drafts, as `get_tree_logits` takes them."""

import numpy as np

from tests.checkpoints import VOCAB


def random_tree(size, seed=0, reach=4):
    """Return tokens and parents. A parent is one of the `reach` nodes before its child.

    No two branches are equal, because no token comes again so soon.
    """
    random = np.random.default_rng(seed)
    tokens = np.resize(random.permutation(np.arange(3, VOCAB)), size).tolist()
    return tokens, [int(random.integers(max(node - reach, -1), node)) for node in range(size)]


def path_to(node, tokens, parents):
    """Return the tokens from the root down to that node."""
    return [] if node < 0 else [*path_to(parents[node], tokens, parents), tokens[node]]
