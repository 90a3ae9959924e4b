"""The CUDA back end: our kernels, with torch for linear layers and for long steps' attention."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kvext.errors import CacheFullError
from kvext.ops import graph, native
from kvext.ops.backend import AttentionRule, StepIndices, Weight, attend_in_pages
from kvext.ops.dense import MOST_DECODE_TOKENS
from kvext.ops.native import Kernels
from kvext.step import Segment

_MOST_REPLAYED_TOKENS = 256
_LARGEST_MASK = 1 << 28  # entries


def _pinned(source: Tensor, device: torch.device) -> Tensor:
    """A copy from other memory would wait for the GPU. Torch keeps this one until it is read."""
    return source.pin_memory() if device.type == "cuda" else source


class DenseMatrix:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight  # [n_outputs, n_inputs]
        self._bias = bias

    def multiply(self, queue: Kernels, out: Tensor, x: Tensor) -> None:
        if out.dtype != x.dtype:
            out.copy_(torch.nn.functional.linear(x, self._weight, self._bias))
        elif self._bias is None:
            torch.mm(x, self._weight.T, out=out)
        else:
            torch.addmm(self._bias, x, self._weight.T, out=out)

    def rows(self, ids: Sequence[int]) -> Tensor:
        device = self._weight.device
        index = _pinned(torch.tensor(ids, device="cpu"), device).to(device, non_blocking=True)
        return self._weight.index_select(0, index)


class CudaBackend:
    """Weights, activations and K/V share one type; the residual stream is float32."""

    chunk_size = 2048
    is_host = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = self.kv_dtype = dtype
        self._workspace = native.Workspace(device)

    def queue(self) -> Kernels:
        return native.queue(self.device, self._workspace)

    def matrix(self, weight: Weight, bias: Tensor | None, n_robust: int | None) -> DenseMatrix:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.contiguous().to(self.device, self.activation_dtype, copy=True)

        dense = weight if isinstance(weight, Tensor) else weight.dense()
        return DenseMatrix(moved(dense), None if bias is None else moved(bias))

    def grow_block(self, block: Tensor, n_pages: int, most_pages: int) -> Tensor:
        for size in (max(n_pages, 2 * len(block)), max(n_pages, len(block) * 9 // 8)):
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

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def upload(self, target: Tensor, source: Tensor) -> None:
        target.copy_(_pinned(source, self.device), non_blocking=True)

    def replay_size(self, segments: Sequence[Segment]) -> int | None:
        """A power of two, so that a batch whose rows come and go needs few graphs."""
        n_tokens = sum(segment.size for segment in segments)
        if n_tokens > _MOST_REPLAYED_TOKENS or _has_prefill(segments):
            return None
        return 1 << (n_tokens - 1).bit_length()

    def record(self, kernels: Callable[[Kernels], None]) -> Callable[[], None]:
        if native.experimental:
            return graph.Replay(kernels, self.device)
        return lambda: kernels(self.queue())

    def attention(
        self,
        queue: Kernels,
        out: Tensor,
        q: Tensor,
        pages: tuple[Tensor, Tensor],
        step: StepIndices,
        rule: AttentionRule,
    ) -> None:
        if not _has_prefill(step.segments):  # one launch whatever the rows, so it can be replayed
            attend_in_pages(queue, out, q, pages, step, rule)
            return
        runs = itertools.groupby(
            enumerate(step.segments), key=lambda entry: entry[1].size > MOST_DECODE_TOKENS
        )
        for is_prefill, run in runs:
            segments = dict(run)
            if is_prefill:
                for row, segment in segments.items():
                    for piece in _pieces(segment, q.shape[1] if rule.sparsity else 1):
                        part = slice(piece.first, piece.first + piece.size)
                        out[part] = _attend_gathered(
                            q[part], pages, step.page_table[row], piece, rule
                        )
            else:
                last = segments[max(segments)]
                part = slice(segments[min(segments)].first, last.first + last.size)
                indices = StepIndices(
                    step.slots[part], step.rows[part], step.kv_lens[part], step.page_table
                )
                attend_in_pages(queue, out[part], q[part], pages, indices, rule)


def _has_prefill(segments: Sequence[Segment]) -> bool:
    return any(segment.size > MOST_DECODE_TOKENS for segment in segments)


def _pieces(segment: Segment, n_masks: int) -> Iterator[Segment]:
    """Runs of queries whose masks stay small, however long the row."""
    most = max(1, _LARGEST_MASK // (n_masks * segment.kv_len))
    for start in range(0, segment.size, most):
        end = min(start + most, segment.size)
        yield Segment(segment.first + start, end - start, segment.kv_len - segment.size + end)


def _attend_gathered(
    q: Tensor, pages: tuple[Tensor, Tensor], table: Tensor, segment: Segment, rule: AttentionRule
) -> Tensor:
    """Gathers one row's K and V, and attends with torch's SDPA."""
    _, n_kv_heads, page_size, _ = pages[0].shape
    group = q.shape[1] // n_kv_heads
    first_query = segment.kv_len - segment.size
    first_key = max(0, first_query + 1 - rule.window) if rule.window else 0
    keys = torch.arange(first_key, segment.kv_len, device=q.device)
    queries = keys[-segment.size :, None]

    seen = keys <= queries  # [n_queries, n_keys]
    if rule.window:
        seen &= keys > queries - rule.window
    if rule.sparsity:
        block_size, local_blocks, stride, head_step = rule.sparsity
        heads = torch.arange(q.shape[1], device=q.device)[:, None, None]
        local = queries // block_size - keys // block_size < local_blocks
        seen = seen & (local | ((keys // block_size + heads * head_step + 1) % stride == 0))

    # Copied for each query head, not expanded: with a head stride of 0, torch's memory-efficient
    # kernel reads the wrong row of the mask when its last tile holds one query.
    k, v = (
        layer[table[keys // page_size], :, keys % page_size].repeat_interleave(group, 1)
        for layer in pages
    )
    q, k, v = (x.contiguous()[None].transpose(1, 2) for x in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=seen.view(1, -1, *seen.shape[-2:]), scale=rule.scale
    )
    return attended[0].transpose(0, 1)
