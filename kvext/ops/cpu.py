"""The CPU back end: every kernel of a step is native, so a step can be recorded and replayed."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.errors import CacheFullError
from kvext.ops import blocks, native
from kvext.ops.backend import Matrix, attend_in_pages
from kvext.ops.blocks import Role
from kvext.ops.native import Kernels
from kvext.ops.quantized import Stack
from kvext.system import allowance
from kvext.system.allowance import Room
from kvext.system.memory import Reservation, reserve

T = TypeVar("T")

_ARENA_BYTES = 256 << 20
_ADAPTER_ARENA_BYTES = 32 << 20
_MEMORY_SHARE = 0.9  # for weights and pages; the rest is for a step, Python and the system


def _narrowed(weight: Tensor) -> Tensor:
    """Return a float32 weight in a 16-bit type if that loses nothing, or else unchanged.

    Float32 files mostly hold weights that were widened from 16 bits. Narrowing them again halves
    the bytes that a step reads, and changes no result.
    """
    if weight.dtype != torch.float32:
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(256)):
            return weight.to(dtype)
    return weight


class _Arena:
    """Allocates matrices end to end in large memory mappings.

    Small matrices thus share huge pages, and prefetching past the end of one reads the next. A
    mapping is returned to the system once all its matrices are gone.
    """

    def __init__(self, mapping_bytes: int) -> None:
        self._mapping_bytes = mapping_bytes
        self.n_taken = 0
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes > len(self._free):
            self._free = reserve(max(n_bytes, self._mapping_bytes))
        taken = self._free[:n_bytes]
        self._free = self._free[n_bytes:]
        self.n_taken += n_bytes
        return taken.view(dtype).view(shape)


class CpuBackend:
    """The back end for the CPU, with float32 activations.

    Weights keep their stored type and are widened in registers, so they lose no precision unless
    `quantize` is given.
    """

    device = torch.device("cpu")
    activation_dtype = torch.float32
    chunk_size = 512
    # In a larger step, the arithmetic hides Python's overhead, and the buffers are too big to keep.
    most_replayed_tokens = 32
    most_recordings = 16
    is_host = True
    attention = staticmethod(attend_in_pages)

    def __init__(
        self, kv_dtype: torch.dtype, n_threads: int = 0, quantize: str | None = None
    ) -> None:
        self._quantize = quantize
        self._n_threads = n_threads  # 0 means as many as torch has at the time
        self.kv_dtype = kv_dtype
        self.weight_bytes = 0
        # With quantised weights, attention may multiply in 16-bit integers. The error of that is
        # negligible beside the weights' own.
        self._is_quantized = False
        self._arena = _Arena(_ARENA_BYTES)
        self._adapter_arena = _Arena(_ADAPTER_ARENA_BYTES)  # separate, as adapters can be unloaded
        self._pages: Reservation | None = None

    def in_order(self, work: Callable[[], T]) -> T:
        return work()

    def queue(self) -> Kernels:
        return native.cpu_queue(self._threads(), self._is_quantized)

    def recorder(self) -> Kernels:
        return native.cpu_recorder(self._is_quantized)

    def replay(self, recorder: Kernels) -> None:
        recorder.replay(self._threads())

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        n_tokens = segments[-1].first + segments[-1].size
        return n_tokens if n_tokens <= self.most_replayed_tokens else None

    def wait(self) -> None:
        """Do nothing, because a CPU kernel has finished when its call returns."""

    def _threads(self) -> int:
        return self._n_threads or torch.get_num_threads()

    def matrix(
        self, weight: Stack, bias: Tensor | None, role: Role = Role.LAYER, n_sensitive: int = 0
    ) -> Matrix:
        queue = native.cpu_queue(self._threads())
        allocate = self._adapter_arena if role is Role.ADAPTER else self._arena
        stored = blocks.stored(queue, allocate, weight, self._quantize, role, n_sensitive)
        if isinstance(stored, Tensor):
            stored = blocks.dense_panels(queue, allocate, _narrowed(stored))
        else:
            self._is_quantized = True
        self.weight_bytes = self._arena.n_taken
        return Matrix(stored, None if bias is None else bias.to(torch.float32, copy=True))

    def multiply(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        adds: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        if adds:
            queue.add_linear(out, x, *matrix, mask)
        else:
            queue.linear(out, x, *matrix)

    def multiply_experts(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor, n_experts: int
    ) -> None:
        queue.expert_linear(out, x, *matrix, chosen, n_experts)

    def room_for_pages(self, asked_bytes: int | None) -> Room:
        """Return the most memory that the block may take.

        If the address space is limited and no size was asked for, it takes half of what is left.
        """
        n_bytes, limit = allowance.physical()
        rooms = [Room(max(int(n_bytes * _MEMORY_SHARE) - self.weight_bytes, 0), limit)]
        if asked_bytes is None:
            rooms += [Room(left // 2, limit) for left, limit in allowance.address_space()]
        self._room = min(rooms)
        return self._room

    def available_bytes(self) -> int:
        return allowance.available()

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        """Extend the block in place.

        The first call reserves address space for its largest size, so growth copies nothing.
        """
        page_bytes = block.shape[1]
        n_bytes = min(self._room.n_bytes // page_bytes, most_pages) * page_bytes
        try:
            self._pages = self._pages or Reservation(n_bytes)
        except OSError as error:  # as under `ulimit -v`
            raise CacheFullError(
                f"cannot reserve {n_bytes} bytes of address space for the cache "
                f"({error.strerror}): load the model with a smaller max_cache_bytes"
            ) from error
        try:
            usable = self._pages.usable(n_pages * page_bytes)
        except OSError as error:
            raise CacheFullError(
                f"the cache cannot grow from {len(block)} to {n_pages} pages: {error.strerror}"
            ) from error
        return usable[: len(usable) // page_bytes * page_bytes].view(-1, page_bytes)

    def shrink_block(self, block: Tensor, n_pages: int) -> Tensor:
        return block[:n_pages]

    def release_memory(self, block: Tensor) -> None:
        if self._pages:
            self._pages.release_after(block.nbytes)
