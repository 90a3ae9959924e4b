"""The CUDA back end: a step of a few tokens is all our kernels, and a longer one takes its matrix
products and its rows' long attention from torch."""

import contextlib
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.errors import CacheFullError
from kvext.ops import blocks, native, prefill, sdpa, self_check
from kvext.ops.backend import AttentionRule, LayerPages, Matrix, StepIndices, attend_in_pages
from kvext.ops.blocks import Role
from kvext.ops.native import Kernels
from kvext.ops.quantized import Stack
from kvext.system.allowance import Room

_MOST_WIDENED_BYTES = 256 << 20  # a larger matrix, such as a head, is widened in parts


class CudaBackend:
    """Activations and dense weights share one type; the residual stream is float32."""

    chunk_size = 2048
    most_replayed_tokens = 16  # and the most that our linear kernel is given
    is_host = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None = None
    ) -> None:
        self.device = device
        self.activation_dtype = self.kv_dtype = dtype
        self.weight_bytes = 0
        self._quantize = quantize
        self._stream = torch.cuda.current_stream(device)
        self._fast = self_check.fast_paths(device)
        # Recorded steps run one at a time, so they all share these two.
        self._workspace = native.Workspace(device)
        self._counter = torch.zeros(1, dtype=torch.int32, device=device)
        sdpa.lower_right_bias()  # now, and not in the middle of a conversation

    def in_order(self) -> contextlib.AbstractContextManager[object]:
        """A model keeps to the stream that it was loaded on, whichever its caller is on. Its inputs
        and results are on the host, so the two streams share nothing."""
        is_current = torch.cuda.current_stream(self.device) == self._stream
        return contextlib.nullcontext() if is_current else torch.cuda.stream(self._stream)

    def queue(self) -> Kernels:
        return native.cuda_queue(self.device, self._fast)

    def recorder(self) -> Kernels:
        return native.cuda_recorder(self.device, self._fast, self._workspace, self._counter)

    def replay(self, recorder: Kernels) -> None:
        recorder.replay(native.current_stream(self.device))

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        """A power of two, so that a batch whose rows come and go needs few graphs."""
        n_tokens = sum(segment.size for segment in segments)
        return 1 << (n_tokens - 1).bit_length() if n_tokens <= self.most_replayed_tokens else None

    def wait(self) -> None:
        self._stream.synchronize()

    def matrix(
        self, weight: Stack, bias: Tensor | None, role: Role = Role.LAYER, n_sensitive: int = 0
    ) -> Matrix:
        host = native.cpu_queue(torch.get_num_threads())
        stored = blocks.stored(host, blocks.zeros, weight, self._quantize, role, n_sensitive)
        if isinstance(stored, Tensor):
            if padding := -stored.shape[1] % 8:  # the kernel loads 16 bytes at a time
                stored = torch.nn.functional.pad(stored, (0, padding))
            stored = stored.contiguous().to(self.device, self.activation_dtype)
        else:
            stored = stored.to(self.device)
        self.weight_bytes += stored.nbytes
        return Matrix(stored, None if bias is None else bias.to(self.device, torch.float32))

    def multiply(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, adds: bool = False
    ) -> None:
        if len(x) <= self.most_replayed_tokens:
            (queue.add_linear if adds else queue.linear)(out, x, *matrix)
        else:
            self._multiply_many(queue, out, x, matrix, adds)

    def multiply_experts(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor, n_experts: int
    ) -> None:
        if len(chosen) <= self.most_replayed_tokens:
            return queue.expert_linear(out, x, *matrix, chosen.flatten(), n_experts)
        experts, order = chosen.flatten().sort()
        edges = torch.arange(n_experts + 1, dtype=torch.int32, device=self.device)
        starts = torch.searchsorted(experts, edges).tolist()
        inputs, results = x[order // (len(out) // len(x))], torch.empty_like(out)
        n_stored = blocks.n_panels_of(out.shape[1]) * native.PANEL_WIDTH
        for expert, (first, end) in enumerate(itertools.pairwise(starts)):
            if first < end:
                own = results[first:end], inputs[first:end]
                self._multiply_many(queue, *own, matrix, adds=False, n_skipped=expert * n_stored)
        out[order] = results

    def _multiply_many(
        self, queue: Kernels, out: Tensor, x: Tensor, matrix: Matrix, adds: bool, n_skipped: int = 0
    ) -> None:
        """With the matrix's outputs from `n_skipped` on."""
        (weights, bias), n_inputs, n_outputs = matrix, x.shape[1], out.shape[1]
        size = min(n_outputs, max(1, _MOST_WIDENED_BYTES // x[0].nbytes // 64) * 64)
        if isinstance(weights, Tensor):
            own = slice(n_skipped, n_skipped + n_outputs)
            offsets = None if bias is None else bias[own]
            return _multiply_with_cublas(out, x, weights[own, :n_inputs], offsets, adds)
        widened = x.new_empty(size, n_inputs)
        for first in range(0, n_outputs, size):
            end = min(first + size, n_outputs)
            own = slice(n_skipped + first, n_skipped + end)
            ids = torch.arange(own.start, own.stop, dtype=torch.int32, device=self.device)
            queue.look_up(part := widened[: end - first], weights, ids, 1)
            offsets = None if bias is None else bias[own]
            _multiply_with_cublas(out[:, first:end], x, part, offsets, adds)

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

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        sizes = [max(n_pages, 2 * len(block)), max(n_pages, len(block) * 9 // 8)]
        # Growing holds the old block beside the new, so by steps a pool could fill only about half
        # of the free memory. One that may need more takes it all while the old block is small.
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


def _multiply_with_cublas(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, adds: bool
) -> None:
    if out.dtype != x.dtype and bias is not None:  # a large bias would swallow the low bits
        _multiply_with_cublas(out, x, weight, None, adds)
        out += bias
        return
    bias = None if bias is None else bias.to(x.dtype)
    if adds:
        out += torch.nn.functional.linear(x, weight, bias)
    elif out.dtype != x.dtype or not out.is_contiguous():
        out.copy_(torch.nn.functional.linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)
