"""One forward pass, as the planner describes it to the runtime."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvext.cache.row import Row


class Segment(NamedTuple):
    """One row's consecutive tokens within a step."""

    first: int  # the index of its first token in the step
    size: int
    kv_len: int  # how many tokens its last token attends to, itself included


class Grid(NamedTuple):
    """An image's consecutive tokens within a step, in a model whose positions have three parts."""

    first: int  # the index of the first of them in the step
    cells: range  # their indices in the image, whose tokens go row by row
    n_columns: int


class Ancestry(NamedTuple):
    """Which keys a tree's node sees: all before the tree, and then its ancestors and itself."""

    start: int  # the index in its row of the tree's first node
    seen: int  # Bit j is set if it sees the key at `start + j`.


class Step:
    """The tokens of one forward pass, where their K/V lies, and which logits to return."""

    def __init__(self, n_groups: int) -> None:
        # These lists have one entry for each token.
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.regimes: list[int] = []
        self.rows: list[int] = []  # an index into `segments`
        self.kv_lens: list[int] = []
        self.adapters: list[Any] = []  # None stands for the base model
        # For each layer group, each token's slot. It is -1 if the token's K/V is already stored.
        self.slots: list[list[int]] = [[] for _ in range(n_groups)]
        # These lists have one entry for each row.
        self.segments: list[Segment] = []
        self.segment_rows: list[Row] = []
        self.page_tables: list[array[int]] = []  # the rows' own, not copies
        # In a recurrent model: the pages of each snapshot that the step reads or writes.
        self.snapshots: list[Sequence[int]] = []
        # For each row, the index in `snapshots` of the one that it starts from, or -1 for none.
        self.sources: list[int] = []
        # By a token's index in the step, the index in `snapshots` of the one to write after it.
        self.targets: dict[int, int] = {}
        # The tokens whose logits are wanted, and where in the result each goes.
        self.logit_index: list[int] = []
        self.logit_targets: list[int] = []
        self.wants_hidden = False  # whether to return final normed states in place of logits
        # The vectors that replace some tokens' embeddings, by the token's index in the step.
        self.embeddings: dict[int, Any] = {}
        # For each token that sees later tokens of its image, by its index in the step: how many
        # of its row's tokens there are up to that image's end.
        self.image_ends: dict[int, int] = {}
        # A grid's tokens all have its start in `positions`. Rows and columns count from there.
        self.grids: list[Grid] = []
        # For each node of a tree that is no chain, by its index in the step.
        self.ancestries: dict[int, Ancestry] = {}
