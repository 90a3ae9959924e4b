"""One forward pass, as the planner describes it to the runtime."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Segment(NamedTuple):
    """One row's consecutive tokens within a step."""

    first: int  # index in the step
    size: int
    kv_len: int  # of its last token


@dataclass
class Step:
    # One entry for each token.
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    regimes: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    kv_lens: list[int] = field(default_factory=list)
    adapters: list[Any] = field(default_factory=list)  # None: the base model
    # For each layer group, each token's slot; -1 if its K/V is already stored.
    slots: list[list[int]] = field(default_factory=list)
    # One entry for each row.
    segments: list[Segment] = field(default_factory=list)
    page_tables: list["array[int]"] = field(default_factory=list)  # the rows' own, not copies
    # In a recurrent model: the pages of each snapshot that the step reads or writes. By their
    # index here, the one that each row starts from, or -1; and those to write after some tokens.
    snapshots: list[Sequence[int]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    targets: dict[int, int] = field(default_factory=dict)
    # The tokens whose logits are wanted, and where in the result each goes.
    logit_index: list[int] = field(default_factory=list)
    logit_targets: list[int] = field(default_factory=list)
    wants_hidden: bool = False  # their final normed states, in place of their logits
    # By index in the step: vectors that stand in for a token's embedding.
    embeddings: dict[int, Any] = field(default_factory=dict)
