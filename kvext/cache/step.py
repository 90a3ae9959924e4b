"""One forward pass, as the planner describes it to the runtime."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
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


@dataclass
class Step:
    """The tokens of one forward pass, where their K/V lies, and which logits to return."""

    # These lists have one entry for each token.
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    regimes: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # an index into `segments`
    kv_lens: list[int] = field(default_factory=list)
    adapters: list[Any] = field(default_factory=list)  # None stands for the base model
    # For each layer group, each token's slot. It is -1 if the token's K/V is already stored.
    slots: list[list[int]] = field(default_factory=list)
    # These lists have one entry for each row.
    segments: list[Segment] = field(default_factory=list)
    segment_rows: list[Row] = field(default_factory=list)
    page_tables: list["array[int]"] = field(default_factory=list)  # the rows' own, not copies
    # In a recurrent model: the pages of each snapshot that the step reads or writes.
    snapshots: list[Sequence[int]] = field(default_factory=list)
    # For each row, the index in `snapshots` of the one that it starts from, or -1 for none.
    sources: list[int] = field(default_factory=list)
    # By a token's index in the step, the index in `snapshots` of the one to write after it.
    targets: dict[int, int] = field(default_factory=dict)
    # The tokens whose logits are wanted, and where in the result each goes.
    logit_index: list[int] = field(default_factory=list)
    logit_targets: list[int] = field(default_factory=list)
    wants_hidden: bool = False  # whether to return final normed states in place of logits
    # The vectors that replace some tokens' embeddings, by the token's index in the step.
    embeddings: dict[int, Any] = field(default_factory=dict)
    # For each token that sees later tokens of its image, by its index in the step: how many of
    # its row's tokens there are up to that image's end.
    image_ends: dict[int, int] = field(default_factory=dict)
    # A grid's tokens all have its start in `positions`. Their rows and columns count from there.
    grids: list[Grid] = field(default_factory=list)
    # For each node of a tree that is no chain, by its index in the step.
    ancestries: dict[int, Ancestry] = field(default_factory=dict)
