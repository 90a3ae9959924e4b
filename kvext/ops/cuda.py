"""The CUDA back end.

A decode step uses only kvext's own kernels, and is recorded. A longer step uses cuBLAS for its
matrix multiplications, and SDPA for the attention of rows that have many new tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.errors import CacheFullError
from kvext.ops import blocks, cublas, native, prefill, sdpa, self_check
from kvext.ops.backend import AttentionRule, LayerPages, Matrix, StepIndices, attend_in_pages
from kvext.ops.blocks import Blocks, Role
from kvext.ops.native import FastPaths, Kernels
from kvext.ops.overrides import overriding
from kvext.ops.quantized import Stack
from kvext.system.allowance import Room

T = TypeVar("T")

_REPLAYED_SIZES = (1, 2, 4, 8, 16, 32, 48, 64)  # A recorded step is padded to one of these.
# Up to this many tokens, kvext's kernel is faster than dequantising a matrix for cuBLAS. Dense
# experts have the same limit, because cuBLAS would need a call for each expert.
_MOST_KERNEL_TOKENS = 256
_MOST_WIDENED_BYTES = 256 << 20  # A larger matrix, such as a head, is dequantised in parts.


class CudaBackend:
    """The back end for one GPU. Matrix multiplications and K/V use `dtype`.

    The residual stream is always float32. Float16 cannot hold every model's activations, so a
    float16 model keeps them in float32, and scales each token into float16's range before it is
    multiplied.
    """

    chunk_size = 2048
    most_replayed_tokens = _REPLAYED_SIZES[-1]
    most_recordings = 48
    is_host = False

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str | None = None,
        *,
        fast: FastPaths | None = None,
    ) -> None:
        """Use the given fast paths or, by default, those that have passed the self-check."""
        self.device = device
        self.kv_dtype = dtype
        self.activation_dtype = torch.float32 if dtype == torch.float16 else dtype
        self.weight_bytes = 0
        self._quantize = quantize
        self._stream = torch.cuda.current_stream(device)
        self._fast = fast or self_check.fast_paths(device)
        if dtype == torch.float32:  # Tensor cores would round the inputs of quantised matrices.
            self._fast = self._fast._replace(linear=False)
        # Recorded steps run one at a time, so they all share these two.
        self._workspace = native.Workspace(device)
        self._counter = torch.zeros(1, dtype=torch.int32, device=device)
        sdpa.lower_right_bias()  # Pay for its slow import now, not in the middle of a conversation.

    def in_order(self, work: Callable[[], T]) -> T:
        """Call `work` on the stream that the model was loaded on, without the caller's autocast.

        A model's inputs and results are on the host, so its stream shares no tensors with the
        caller's.
        """
        stream_on_our_device = torch.cuda.current_stream(self.device)
        had_autocast = torch.is_autocast_enabled("cuda")
        if stream_on_our_device == self._stream and not had_autocast:
            return work()
        stream_on_callers_device = torch.cuda.current_stream()

        def change() -> None:
            torch.cuda.set_stream(self._stream)
            torch.set_autocast_enabled("cuda", False)

        def restore() -> None:
            torch.set_autocast_enabled("cuda", had_autocast)
            # Setting a stream also makes its device the current one, so the caller's comes last.
            torch.cuda.set_stream(stream_on_our_device)
            torch.cuda.set_stream(stream_on_callers_device)

        return overriding(change, restore, work)

    def queue(self) -> Kernels:
        return native.cuda_queue(self.device, self._fast)

    def recorder(self) -> Kernels:
        return native.cuda_recorder(self.device, self._fast, self._workspace, self._counter)

    def replay(self, recorder: Kernels) -> None:
        recorder.replay(native.current_stream(self.device))

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        """Pad the step to one of a few sizes, so that a changing batch needs few graphs."""
        if any(map(prefill.is_prefill, segments)):  # SDPA cannot be part of a recording.
            return None
        n_tokens = sum(segment.size for segment in segments)
        return next((size for size in _REPLAYED_SIZES if size >= n_tokens), None)

    def wait(self) -> None:
        self._stream.synchronize()

    def matrix(
        self, weight: Stack, bias: Tensor | None, role: Role = Role.LAYER, n_sensitive: int = 0
    ) -> Matrix:
        host = native.cpu_queue(torch.get_num_threads())
        stored = blocks.stored(host, blocks.zeros, weight, self._quantize, role, n_sensitive)
        if isinstance(stored, Tensor):
            padding = -stored.shape[1] % 8  # The kernel loads 16 bytes at a time.
            if padding:
                stored = torch.nn.functional.pad(stored, (0, padding))
            # A float16 file may keep some tensors in a wider type, with values too large for it.
            dtype = stored.dtype if self.kv_dtype == torch.float16 else self.kv_dtype
            stored = stored.contiguous().to(self.device, dtype)
        else:
            stored = stored.to(self.device)
        self.weight_bytes += stored.nbytes
        return Matrix(stored, None if bias is None else bias.to(self.device, torch.float32))

    def multiply(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        adds: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        is_quantised = isinstance(matrix.weights, Blocks)
        most = _MOST_KERNEL_TOKENS if is_quantised else self.most_replayed_tokens
        if len(x) > most and mask is None and self._cublas_gives(out.dtype, matrix):
            self._multiply_many(queue, out, x, matrix, adds)
        elif adds:
            queue.add_linear(out, x, *matrix, mask)
        else:
            queue.linear(out, x, *matrix)

    def multiply_experts(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor, n_experts: int
    ) -> None:
        is_few = chosen.numel() <= _MOST_KERNEL_TOKENS * n_experts
        if is_few or not self._cublas_gives(out.dtype, matrix):
            return queue.expert_linear(out, x, *matrix, chosen, n_experts)
        # Sort the tokens by expert, and call cuBLAS once for each expert that has any.
        experts, order = chosen.flatten().sort()
        edges = torch.arange(n_experts + 1, dtype=torch.int32, device=self.device)
        starts = torch.searchsorted(experts, edges).tolist()
        inputs = x[order // (len(out) // len(x))]
        results = torch.empty_like(out)
        n_stored = blocks.n_panels_of(out.shape[1]) * native.PANEL_WIDTH
        for expert, (first, end) in enumerate(itertools.pairwise(starts)):
            if first < end:
                own = slice(first, end)
                self._multiply_many(
                    queue, results[own], inputs[own], matrix, False, n_skipped=expert * n_stored
                )
        out[order] = results

    def _cublas_gives(self, dtype: torch.dtype, matrix: Matrix) -> bool:
        """Return whether cuBLAS can give results of `dtype` without first rounding to 16 bits."""
        weights = matrix.weights
        product_dtype = weights.dtype if isinstance(weights, Tensor) else self.kv_dtype
        return dtype == product_dtype or cublas.GIVES_FLOAT32

    def _multiply_many(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, adds: bool, n_skipped: int = 0
    ) -> None:
        """Multiply through cuBLAS, using the matrix's outputs from `n_skipped` on."""
        weights, bias = matrix
        n_inputs = x.shape[1]
        n_outputs = out.shape[1]
        if isinstance(weights, Tensor):
            own = slice(n_skipped, n_skipped + n_outputs)
            own_bias = None if bias is None else bias[own]
            return cublas.multiply(out, x, weights[own, :n_inputs], own_bias, adds)
        # cuBLAS cannot read quantised weights, so dequantise them a part at a time.
        n_fitting = _MOST_WIDENED_BYTES // (n_inputs * self.kv_dtype.itemsize)
        size = min(n_outputs, max(1, n_fitting // 64) * 64)
        widened = x.new_empty(size, n_inputs, dtype=self.kv_dtype)
        for first in range(0, n_outputs, size):
            end = min(first + size, n_outputs)
            own = slice(n_skipped + first, n_skipped + end)
            ids = torch.arange(own.start, own.stop, dtype=torch.int32, device=self.device)
            part = widened[: end - first]
            queue.look_up(part, weights, ids, 1)
            own_bias = None if bias is None else bias[own]
            cublas.multiply(out[:, first:end], x, part, own_bias, adds)

    def attention(
        self,
        queue: Kernels,
        out: Tensor,
        q: Tensor,
        pages: LayerPages,
        step: StepIndices,
        rule: AttentionRule,
    ) -> None:
        attend = prefill.attend if any(map(prefill.is_prefill, step.segments)) else attend_in_pages
        attend(queue, out, q, pages, step, rule)

    def room_for_pages(self, asked_bytes: int | None) -> Room:
        total = torch.cuda.mem_get_info(self.device)[1]
        return Room(max(total - self.weight_bytes, 0), f"{self.device}'s memory")

    def available_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        # Try to double the block. If memory is too short for that, grow it by an eighth.
        sizes = [max(n_pages, 2 * len(block)), max(n_pages, len(block) * 9 // 8)]
        # Growing holds the old block beside the new one, so step by step a pool could fill only
        # about half of the free memory. A pool whose cap is higher than that allocates the whole
        # cap now, while the old block is still small.
        most_bytes = most_pages * block.shape[1]
        free, total = torch.cuda.mem_get_info(self.device)
        if free < 2 * most_bytes and most_bytes < total:
            sizes.insert(0, most_pages)
        for size in sizes:
            try:
                grown = block.new_empty(min(size, most_pages), *block.shape[1:])
            except torch.OutOfMemoryError:
                continue
            grown[: len(block)] = block
            return grown
        raise CacheFullError(
            f"the cache cannot grow from {len(block)} to {n_pages} pages: "
            f"{self.device} is out of memory"
        )

    def shrink_block(self, block: Tensor, n_pages: int) -> Tensor:
        try:
            return block[:n_pages].clone() if n_pages < len(block) else block
        except torch.OutOfMemoryError:
            return block

    def release_memory(self, block: Tensor) -> None:
        torch.cuda.empty_cache()
