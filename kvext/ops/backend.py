"""The interface through which the decoder and the runtime use a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.ops.blocks import Blocks, Role
from kvext.ops.native import Kernels
from kvext.ops.quantized import Stack
from kvext.system.allowance import Room

T = TypeVar("T")

CELL = 16  # Recurrent state is stored in cells of this many floats.
SEEN_BITS = 32  # in each word of `StepIndices.seen`


class BlockSparsity(NamedTuple):
    """A query sees its last `local_blocks` blocks, and every `stride`-th block before them."""

    block_size: int
    local_blocks: int
    stride: int
    head_step: int  # how far each query head shifts the strided blocks


class AttentionRule(NamedTuple):
    """How a layer scales its attention scores, and which keys its queries see."""

    scale: float
    window: int = 0  # 0 means no sliding window
    sparsity: BlockSparsity | None = None
    sinks: Tensor | None = None  # float32 [n_heads]: the score of one more key, whose value is zero
    # Unless it is 0, a score s becomes score_cap * tanh(s / score_cap). Such a rule has neither
    # sparsity nor sinks.
    score_cap: float = 0.0


class Int8Pages(NamedTuple):
    """One layer's K or V as int8 codes, with a scale for each token and head."""

    codes: Tensor  # [n_pages, n_kv_heads, page_size, head_dim]
    scales: Tensor  # float32 [n_pages, n_kv_heads, page_size, 1]


LayerPages = tuple[Tensor | Int8Pages, Tensor | Int8Pages]  # K and V


class States(NamedTuple):
    """Where a step reads and writes snapshots of the recurrent state. See csrc/recurrence.h."""

    cells: Tensor  # the whole pool, as float32 [n_pages, cells, CELL]
    table: Tensor  # [n_snapshots, n_pages]: each snapshot's pages
    runs: Tensor  # [n_rows, 3]: each row's first token, its token count, and the snapshot it reads
    targets: Tensor  # [n_tokens]: the snapshot to write after each token, or a negative number


@dataclass
class StepIndices:
    """A step's int32 arrays for one layer group, on the device."""

    slots: Tensor  # [n_tokens]
    rows: Tensor  # [n_tokens]
    kv_lens: Tensor  # [n_tokens]
    page_table: Tensor  # [n_rows, width]
    segments: Sequence[Segment] = ()
    # [n_tokens]: how many of its row's keys each token sees, if some see past themselves. None sees
    # past its segment. A window still counts back from the token, whose place `kv_lens` gives.
    kv_ends: Tensor | None = None
    # [n_tokens, n_words] and [n_tokens]: token t sees key `seen_starts[t] + j` only if bit j of
    # `seen[t]` is set, and the words reach its last key. A token with no mask starts past its keys.
    # A hidden key takes up no position, so a window and block sparsity count a tree by its depths.
    seen: Tensor | None = None
    seen_starts: Tensor | None = None

    def of_tokens(self, index: Tensor | slice) -> "StepIndices":
        """Return the indices of only those tokens."""
        slots, rows, kv_lens = (x[index] for x in (self.slots, self.rows, self.kv_lens))
        optional = self.kv_ends, self.seen, self.seen_starts
        kv_ends, seen, seen_starts = (None if x is None else x[index] for x in optional)
        return StepIndices(slots, rows, kv_lens, self.page_table, (), kv_ends, seen, seen_starts)


class Matrix(NamedTuple):
    """A linear layer's weight and bias, or an embedding table, in the device's own layout."""

    weights: Tensor | Blocks
    bias: Tensor | None  # float32


class Backend(Protocol):
    """Runs kernels on one device, and holds weights and the pool's memory there.

    The pool's memory is one tensor, [n_pages, page_bytes], which the methods call the block.
    """

    device: torch.device
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype  # for the layers that need no wider type
    chunk_size: int  # the most tokens in a step, which bounds scratch memory
    most_replayed_tokens: int  # A step with more tokens is not recorded.
    most_recordings: int  # Beyond this many, the least recently used recording is dropped.
    weight_bytes: int
    is_host: bool  # whether it uses host memory, where pages cost nothing until they are written

    def in_order(self, work: Callable[[], T]) -> T:
        """Call `work`, whose kernels then run after all that any thread has already submitted."""

    def queue(self) -> Kernels:
        """Return a queue that runs each kernel immediately."""

    def recorder(self) -> Kernels:
        """Return a queue that checks kernels' arguments, and keeps the kernels for `replay`.

        Each replay reads and writes the tensors that were recorded.
        """

    def replay(self, recorder: Kernels) -> None: ...

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        """Return the token count that a step is padded to for replay, or None if it is not."""

    def wait(self) -> None:
        """Block until the device has finished all submitted work."""

    def matrix(
        self, weight: Stack, bias: Tensor | None, role: Role = Role.LAYER, n_sensitive: int = 0
    ) -> Matrix:
        """Convert a CPU weight [n_outputs, n_inputs] to this device's layout.

        The given weight is not kept. If the back end quantises it, the last `n_sensitive` outputs
        get at least 6 bits.
        """

    def multiply(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        adds: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        """Set out [n, n_outputs] to x [n, n_inputs] @ weight.T + bias.

        With `adds`, add the result to `out` instead, skipping tokens whose int32 `mask` is 0.
        """

    def multiply_experts(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor, n_experts: int
    ) -> None:
        """Multiply each token by the experts that `chosen` [n_tokens, n_chosen] names for it.

        `matrix` holds the experts' matrices end to end, each padded to whole panels. `out` has a
        row for each choice. `x` has a row either for each choice or for each token.
        """

    def room_for_pages(self, asked_bytes: int | None) -> Room:
        """Return the most memory that the block can ever take, once the weights are loaded."""

    def available_bytes(self) -> int:
        """Return how much of the device's memory nobody is using at the moment."""

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        """Return a block of `n_pages` to `most_pages` pages that starts with those of `block`."""

    def shrink_block(self, block: Tensor, n_pages: int) -> Tensor:
        """Return a block that holds the first `n_pages` pages of `block`."""

    def release_memory(self, block: Tensor) -> None:
        """Give the system back the memory of all pages that are not in `block`."""

    def attention(
        self,
        queue: Kernels,
        out: Tensor,
        q: Tensor,
        pages: LayerPages,
        step: StepIndices,
        rule: AttentionRule,
    ) -> None:
        """Attend with q [n_tokens, n_heads, head_dim]. K and V are already appended."""


def attend_in_pages(
    queue: Kernels,
    out: Tensor,
    q: Tensor,
    pages: LayerPages,
    step: StepIndices,
    rule: AttentionRule,
) -> None:
    """Run the attention kernel, which reads K and V directly from their pages."""
    scale, window, sparsity, sinks, cap = rule
    table = step.page_table
    keys = step.kv_lens, step.kv_ends, step.seen, step.seen_starts
    if cap:
        queue.capped_attention(out, q, *pages, table, keys, step.rows, scale, window, cap)
    else:
        queue.attention(
            out, None, q, *pages, table, keys, None, step.rows, scale, window, sparsity, sinks
        )
