"""What the decoder and the runtime need from a device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.ops.blocks import Blocks, Role
from kvext.ops.native import Kernels
from kvext.ops.quantized import Stack
from kvext.system.allowance import Room

CELL = 16  # floats


class BlockSparsity(NamedTuple):
    """A query sees its last `local_blocks` blocks, and every `stride`-th block before them."""

    block_size: int
    local_blocks: int
    stride: int
    head_step: int  # how far each query head shifts the strided blocks


class AttentionRule(NamedTuple):
    scale: float
    window: int = 0  # 0: none
    sparsity: BlockSparsity | None = None
    sinks: Tensor | None = None  # float32 [n_heads]: the score of one more key, whose value is zero


class Int8Pages(NamedTuple):
    codes: Tensor  # [n_pages, n_kv_heads, page_size, head_dim]
    scales: Tensor  # float32 [n_pages, n_kv_heads, page_size, 1]


LayerPages = tuple[Tensor | Int8Pages, Tensor | Int8Pages]  # K and V


class States(NamedTuple):
    """A step's snapshots of the recurrent state. csrc/recurrence.h has the details."""

    cells: Tensor  # the whole pool, as float32 [n_pages, cells, CELL]
    table: Tensor  # [n_snapshots, n_pages]
    runs: Tensor  # [n_rows, 3]: its first token, its count of them, and the snapshot that it reads
    targets: Tensor  # [n_tokens]


@dataclass
class StepIndices:
    """A step's int32 arrays for one layer group, on the device."""

    slots: Tensor  # [n_tokens]
    rows: Tensor  # [n_tokens]
    kv_lens: Tensor  # [n_tokens]
    page_table: Tensor  # [n_rows, width]
    segments: Sequence[Segment] = ()


class Matrix(NamedTuple):
    """A linear layer's weight and bias, or an embedding table, in the device's own layout."""

    weights: Tensor | Blocks
    bias: Tensor | None  # float32


class Backend(Protocol):
    device: torch.device
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype  # of a layer that needs no wider one
    chunk_size: int  # the most tokens in a step, which bounds scratch memory
    most_replayed_tokens: int
    most_recordings: int  # of different shapes of step; the least recently used gives way
    weight_bytes: int
    is_host: bool  # whether its memory is the host's, where unwritten pages cost nothing

    def in_order(self) -> AbstractContextManager[object]:
        """Within it, work runs behind all that any thread has given this back end."""

    def queue(self) -> Kernels:
        """Runs kernels at once."""

    def recorder(self) -> Kernels:
        """Checks kernels' arguments now, and keeps them for `replay` on the same tensors."""

    def replay(self, recorder: Kernels) -> None: ...

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        """The padded token count at which such a step is replayed; None if it is not."""

    def wait(self) -> None:
        """Until the device has done all that it was given."""

    def matrix(
        self, weight: Stack, bias: Tensor | None, role: Role = Role.LAYER, n_sensitive: int = 0
    ) -> Matrix:
        """From a CPU weight [n_outputs, n_inputs], which is not kept. If weights are quantised,
        the last `n_sensitive` outputs keep 6 bits or more."""

    def multiply(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        adds: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        """Set out [n, n_outputs] to x [n, n_inputs] @ weight.T + bias. If it `adds`, add that to
        out instead, except for the tokens where the int32 `mask` is 0."""

    def multiply_experts(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor, n_experts: int
    ) -> None:
        """The same through the experts' matrices, which lie end to end in whole panels. `chosen` is
        [n_tokens, n_chosen]. Out has a row for each choice, and x for each choice or each token."""

    def room_for_pages(self, asked_bytes: int | None) -> Room:
        """The most that the block can ever take, beside the weights."""

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        """A block of `n_pages` to `most_pages` pages that starts with the contents of `block`."""

    def shrink_block(self, block: Tensor, n_pages: int) -> Tensor:
        """A block with the first `n_pages` pages."""

    def release_memory(self, block: Tensor) -> None:
        """Hand the memory of all pages but this block's back to the system."""

    def attention(
        self,
        queue: Kernels,
        out: Tensor,
        q: Tensor,
        pages: LayerPages,
        step: StepIndices,
        rule: AttentionRule,
    ) -> None:
        """Causal attention of q [n_tokens, n_heads, head_dim] over K and V already appended."""


def attend_in_pages(
    queue: Kernels,
    out: Tensor,
    q: Tensor,
    pages: LayerPages,
    step: StepIndices,
    rule: AttentionRule,
) -> None:
    (scale, window, sparsity, sinks), table, lengths = rule, step.page_table, step.kv_lens
    queue.attention(
        out, None, q, *pages, table, lengths, None, step.rows, scale, window, sparsity, sinks
    )
