"""The self-check's small cases. Each runs the same calls on the same inputs, on either device."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvext.ops import blocks, native
from kvext.ops.backend import CELL, Int8Pages
from kvext.ops.blocks import Blocks, Role
from kvext.ops.native import PANEL_WIDTH, FastPaths, Kernels
from kvext.ops.quantized import MXFP4, Format, Groups, QuantizedWeight, Stack

Results = Iterator[Tensor]

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Side:
    """Makes a case's inputs, and runs its kernels, on one of the two devices being compared.

    Both sides draw the same random numbers. They use NumPy, so torch's random state is unchanged.
    """

    def __init__(self, device: torch.device, fast: FastPaths = native.PLAIN) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.queue: Kernels = (
            native.cuda_queue(device, fast) if self.is_gpu else native.cpu_queue(1)
        )
        self._fast = fast
        self._random = np.random.default_rng(0)
        self._counter = self.ints(0)

    def recorder(self) -> Kernels:
        if not self.is_gpu:
            return native.cpu_recorder()
        workspace = native.Workspace(self.device)
        return native.cuda_recorder(self.device, self._fast, workspace, self._counter)

    def replay(self, recorder: Kernels) -> None:
        recorder.replay(native.current_stream(self.device) if self.is_gpu else 1)

    def ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def stored(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return random values that have this type on both devices."""
        return self._on_host(*shape).to(self.device, dtype)

    def activations(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Return random values of this type. The CPU's kernels take them as float32."""
        values = self.stored(*shape, dtype=dtype)
        return values if self.is_gpu else values.float()

    def dense(self, n_outputs: int, n_inputs: int, dtype: torch.dtype) -> Tensor:
        weight = self._on_host(n_outputs, n_inputs).div(n_inputs**0.5).to(dtype)
        if self.is_gpu:
            return weight.to(self.device)
        return blocks.dense_panels(native.cpu_queue(1), blocks.zeros, weight)

    def quantised(self, n_inputs: int, *formats: Format) -> Blocks:
        """Return two panels in the two given formats, or without any in kvext's own int4."""
        source: Stack
        if formats:
            source = [self._from_a_file(n_inputs, kind) for kind in formats]
        else:
            source = self._on_host(2 * PANEL_WIDTH, n_inputs)
        queue = native.cpu_queue(1)
        stored = blocks.stored(queue, blocks.zeros, source, "int4", Role.LAYER, PANEL_WIDTH)
        assert isinstance(stored, Blocks)
        return stored.to(self.device)

    def _from_a_file(self, n_inputs: int, kind: Format) -> QuantizedWeight:
        shape = PANEL_WIDTH, n_inputs // kind.group
        codes = self._random.integers(2 * kind.zero - 1, size=(*shape, kind.group), dtype=np.uint8)
        scales, offsets = self._on_host(2, *shape)
        stored = [torch.from_numpy(codes), scales / kind.zero]
        if kind.has_offsets:
            stored.append(offsets.round())
        return QuantizedWeight(kind, n_inputs, tuple(stored), Groups)

    def _on_host(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32))


def _attend(side: Side, q: Tensor, k: Tensor | Int8Pages, v: Tensor | Int8Pages) -> Tensor:
    """Attend with two rows that share one page of 150 keys, which is two splits."""
    out = torch.full_like(q, torch.nan)
    table = side.ints(0, 0)[:, None]
    lengths = side.ints(150, 140)
    side.queue.attention(out, None, q, k, v, table, lengths, None, None, None, 0, None, None)
    return out


def _int8_pages(side: Side, head_dim: int) -> list[Int8Pages]:
    codes = side.stored(2, 1, 1, 150, head_dim).mul(20).to(torch.int8)
    scales = side.stored(2, 1, 1, 150, 1).abs() / 20
    return list(map(Int8Pages, codes, scales))


def attention(side: Side) -> Results:
    for head_dim in (64, 96, 128, 256):
        for dtype in _TYPES:
            k, v = side.stored(2, 1, 1, 150, head_dim, dtype=dtype)
            yield _attend(side, side.activations(2, 5, head_dim, dtype=dtype), k, v)
        q = side.stored(2, 5, head_dim)
        yield _attend(side, q, *side.stored(2, 1, 1, 150, head_dim, dtype=torch.float16))
        yield _attend(side, q, *_int8_pages(side, head_dim))


def masked_attention(side: Side) -> Results:
    """Attend with the last two nodes of a tree of 40, whose windows reach past its root."""
    table = side.ints(0, 0)[:, None]
    seen = side.ints(0x10101011, 0x41, 0x01010103, 0x82).view(2, 2)
    keys = side.ints(149, 150), None, seen, side.ints(110, 110)
    for dtype in (*_TYPES, torch.int8):
        k: Tensor | Int8Pages
        v: Tensor | Int8Pages
        if dtype == torch.int8:
            k, v = _int8_pages(side, 64)
        else:
            k, v = side.stored(2, 1, 1, 150, 64, dtype=dtype)
        q = side.stored(2, 2, 64)
        out = torch.full_like(q, torch.nan)
        side.queue.attention(out, None, q, k, v, table, keys, None, None, None, 12, None, None)
        yield out


def linear(side: Side) -> Results:
    n_inputs = 416  # The tensor-core kernel cuts this into two slices, and ends in mid-stage.
    half, single = torch.float16, torch.float32
    matrices: list[tuple[Tensor | Blocks, torch.dtype]] = [
        (side.dense(64, n_inputs, torch.bfloat16), torch.bfloat16),
        (side.dense(64, n_inputs, half), single),
        (side.dense(64, n_inputs, single), single),
        (side.quantised(n_inputs), torch.bfloat16),
        (side.quantised(n_inputs, Format(5, 32, half, True), Format(6, 16, single, True)), single),
        (side.quantised(n_inputs, Format(8, 32, half), MXFP4), single),
    ]
    for weights, dtype in matrices:
        for n_tokens in (3, 19):
            x = side.activations(n_tokens, n_inputs, dtype=dtype)
            out = torch.full((n_tokens, 64), torch.nan, dtype=single, device=side.device)
            side.queue.linear(out, x, weights, None)
            yield out
            mask = side.ints(*(token % 3 for token in range(n_tokens)))
            total = out.clone()
            side.queue.add_linear(total, x, weights, None, mask)
            yield total
        # The same two panels serve as two experts.
        out = x.new_full((len(x), PANEL_WIDTH), torch.nan)
        chosen = side.ints(*(token // 7 % 2 for token in range(len(x))))[:, None]
        side.queue.expert_linear(out, x, weights, None, chosen, 2)
        yield out
        rows = x[:2].clone()
        side.queue.look_up(rows, weights, side.ints(5, 40), 1)
        yield rows


def recorded_step(side: Side) -> Results:
    """Run attention, an MLP and a norm, with dense weights and with quantised ones."""
    dtype = torch.bfloat16
    for up in side.dense(64, 128, dtype), side.quantised(128):
        q, attended, normed, update = side.activations(4, 2, 128, dtype=dtype)
        gates = side.activations(2, 64, dtype=dtype)
        activated = side.activations(2, 32, dtype=dtype)
        k, v = side.stored(2, 1, 1, 20, 128, dtype=dtype)
        down = side.dense(128, 32, dtype)
        residual = side.stored(2, 128)
        gain = side.stored(128)
        rows = side.ints(0, 0)[:, None], side.ints(20, 17), None, None
        recorder = side.recorder()
        recorder.attention(attended[:, None], None, q[:, None], k, v, *rows, None, 0, None, None)
        recorder.norm(normed, attended, residual, gain, None, 0, False, 1)
        recorder.linear(gates, normed, up, None)
        recorder.activate(activated, gates, "gated_silu", 0, None)
        recorder.linear(update, activated, down, None)
        recorder.norm(normed, update, residual, gain, None, 0, False, 1)
        for _ in range(3):  # The second run builds the CUDA graph, and the third reuses it.
            q.copy_(side.activations(2, 128, dtype=dtype))
            side.replay(recorder)
            yield normed.clone()


def page_writes(side: Side) -> Results:
    for dtype in _TYPES:
        pages = side.stored(2, 2, 1, 4, 16, dtype=dtype)
        slots = side.ints(5, 0, 2)
        k_pages, v_pages = pages
        k, v = side.stored(2, 3, 1, 16, dtype=dtype)
        side.queue.append(k_pages, v_pages, k, v, slots)
        side.queue.compact(k_pages, v_pages, slots, side.ints(0, 2, 7))
        q, k, v = side.activations(3, 3, 1, 16, dtype=dtype)
        side.queue.rope_append(k_pages, v_pages, q, k, v, side.ints(1, -1, 4), side.stored(3, 2, 8))
        yield from (pages, q)


def routing(side: Side) -> Results:
    chosen = side.ints(*[0] * 6).view(3, 2)
    weights = side.stored(3, 2)
    side.queue.route(chosen, weights, side.stored(3, 40), "softmax", 0)
    mixed = side.stored(3, 24)
    side.queue.mix(mixed, side.stored(3, 2, 24), weights)
    yield from (chosen, mixed)


def sampling(side: Side) -> Results:
    """Yield a one-hot row for the best token, and for draws within top-k and within top-p."""
    uniform = 0.6
    limits = [(1, 1.0), (20, 1.0), (1000, 0.8)]  # top_k and top_p
    logits = side.stored(len(limits), 1000) * 3
    if side.is_gpu:
        rules = np.zeros(len(limits), native.RULE)
        rules["top_k"], rules["top_p"] = zip(*limits, strict=True)
        rules["samples"][1:] = 1  # The first row is greedy.
        rules["penalty"] = rules["temperature"] = 1
        rules["allowed"] = rules["penalised"] = rules["banned"] = -1
        rules["uniform"] = uniform
        words = torch.from_numpy(rules.view(np.int32)).view(len(limits), -1).to(side.device)
        results = words.new_zeros(len(limits), 1, 3)
        no_masks = words.new_zeros(0, math.ceil(logits.shape[1] / 32))
        native.cuda_queue(side.device, native.PLAIN).choose(results, logits, words, no_masks)
        tokens = results[:, 0, 0].tolist()
    else:
        tokens = []
        for row, (top_k, top_p) in zip(logits, limits, strict=True):
            best, ids = row.topk(top_k)
            probabilities = best.softmax(0)
            kept = ids[probabilities.cumsum(0) - probabilities < top_p]
            if top_p == 1:  # A draw goes through the tokens by id, unless top-p has sorted them.
                kept = kept.sort().values
            cumulative = row[kept].softmax(0).cumsum(0)
            tokens.append(int(kept[(cumulative <= uniform).sum()]))
    for token in tokens:
        yield torch.arange(logits.shape[1], device="cpu") == token


def recurrence(side: Side) -> Results:
    """Run three tokens from one snapshot of the recurrent state, and write another."""
    cells = side.stored(2, 16, CELL)
    states = cells, side.ints(0, 1)[:, None], side.ints(0, 3, 0)[None], side.ints(-1, -1, 1)
    out, x = side.stored(2, 3, CELL)
    side.queue.convolve(out, x, side.stored(4, CELL), None, True, states, 0)
    result, q, k, v = side.stored(4, 3, 1, 8)
    beta, dt = side.stored(2, 3, 1)
    rate, bias = side.stored(2, 1).abs()
    side.queue.delta_rule(result, q, k, v, beta, dt, rate, bias, states, 3)
    yield from (out, result)
