"""Compares CUDA's fast paths with torch, once for each device, and turns off any that disagrees.

The references are products and sums of small tensors, so cuBLAS need not start, and neither TF32
nor torch's random state comes into it.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvext.ops import blocks, native
from kvext.ops.blocks import Role
from kvext.ops.native import FastPaths
from kvext.ops.quantized import Format, Groups, QuantizedWeight

Comparisons = Iterator[tuple[Tensor, Tensor]]  # each result, and what torch gives

_NARROW_TYPES = (torch.float16, torch.bfloat16)
_SCALE = 0.25
_MOST_ERROR = 0.02  # of the largest value: several roundings to bfloat16

_found: dict[torch.device, FastPaths] = {}
_lock = threading.Lock()


def fast_paths(gpu: torch.device) -> FastPaths:
    if gpu in _found:
        return _found[gpu]
    if torch.cuda.is_current_stream_capturing():  # the check would break the caller's capture
        return native.PLAIN
    with _lock, torch.inference_mode():
        if gpu not in _found:
            # Each path is tried together with those that have passed, as a model will run them.
            fast, failures = native.PLAIN, []
            for path, (name, compare) in _CHECKS.items():
                tried = fast._replace(**{path: True})
                if problem := _problem(compare(_Inputs(gpu), tried)):
                    failures.append(
                        f"{name} {problem} on {gpu} ({torch.cuda.get_device_name(gpu)})"
                    )
                else:
                    fast = tried
            _found[gpu] = fast
            for failure in failures:
                message = f"kvext's {failure}, so a slower path is taken in its place"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _found[gpu]


def _problem(comparisons: Comparisons) -> str | None:
    try:
        errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in comparisons]
        error = torch.stack(errors).max().item()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as raised:
        return f"failed ({raised})"
    return (
        None if error <= _MOST_ERROR else f"differs from torch by {error:.2g} of the largest value"
    )


class _Inputs:
    def __init__(self, gpu: torch.device) -> None:
        self.gpu = gpu
        self._random = np.random.default_rng(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32))

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.on_host(*shape).to(self.gpu, dtype)

    def ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.gpu)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float()[..., None, :] * weight.float()).sum(-1)


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Over the one page that k and v hold."""
    return _product((_product(q, k[0, 0]) * _SCALE).softmax(2), v[0, 0].T)


def _attention(random: _Inputs, fast: FastPaths) -> Comparisons:
    length = 600  # enough for each warp to use both of its stages
    queue, table, lengths = (
        native.cuda_queue(random.gpu, fast),
        random.ints(0)[None],
        random.ints(length),
    )
    longest = random(2, 1, 1, length, 128)
    for dtype in _NARROW_TYPES:
        for head_dim in (64, 96, 128):
            q, (k, v) = random(1, 9, head_dim, dtype=dtype), longest[..., :head_dim].to(dtype)
            out = torch.empty_like(q)
            queue.attention(out, None, q, k, v, table, lengths, None, None, _SCALE, 0, None)
            yield out, _attended(q, k, v)


def _linear(random: _Inputs, fast: FastPaths) -> Comparisons:
    queue, weight = native.cuda_queue(random.gpu, fast), random.on_host(64, 160)
    cases: list[tuple[Tensor | blocks.Blocks, Tensor]] = []
    noise = weight.view(torch.uint8)[:, ::4].contiguous()

    def from_a_file(kind: Format) -> QuantizedWeight:
        codes = (noise[:32] % (2 * kind.zero)).unflatten(1, (-1, kind.group))
        scales, offsets = random.on_host(2, *codes.shape[:2])
        return QuantizedWeight(kind, 160, (codes, scales / kind.zero, offsets.round()), Groups)

    # Each has panels of two formats.
    formats = Format(5, 32, torch.float16, True), Format(6, 16, torch.float32, True)
    for source in (weight, list(map(from_a_file, formats))):
        stored = blocks.stored(native.cpu_queue(1), blocks.zeros, source, "int4", Role.LAYER, 32)
        on_gpu, widened = stored.to(random.gpu), random(64, 160)
        queue.look_up(widened, on_gpu, random.ints(*range(64)), 1)
        cases.append((on_gpu, widened))
    for dtype in _NARROW_TYPES:
        x = random(11, 160, dtype=dtype)
        for weights, values in [*cases, (widened.to(dtype), widened)]:
            expected = _product(x, values)
            for n_tokens in (3, 11):
                out = torch.full_like(expected[:n_tokens], torch.nan)
                queue.linear(out, x[:n_tokens], weights, None)
                yield out, expected[:n_tokens]


def _recorded_step(random: _Inputs, fast: FastPaths) -> Comparisons:
    """Attention, then an MLP and a norm."""
    narrow = functools.partial(random, dtype=torch.bfloat16)
    (q, attended), (k, v) = narrow(2, 3, 1, 128), narrow(2, 1, 1, 20, 128)
    up, down, residual, gain = narrow(64, 128), narrow(96, 32), random(3, 96), random(96)
    gates, activated, update, normed = (narrow(3, width) for width in (64, 32, 96, 96))
    table, lengths, counter = random.ints(0, 0, 0)[:, None], random.ints(20, 20, 20), random.ints(0)
    recorder = native.cuda_recorder(random.gpu, fast, native.Workspace(random.gpu), counter)
    recorder.attention(attended, None, q, k, v, table, lengths, None, None, _SCALE, 0, None)
    recorder.linear(gates, attended[:, 0], up, None)
    recorder.activate(activated, gates, "gated_silu", 0)
    recorder.linear(update, activated, down, None)
    recorder.norm(normed, update, residual, gain, None, 0, False)
    for _ in range(3):  # the second run builds the graph, and the third takes it again
        q.copy_(narrow(3, 1, 128))
        gate, gated = _product(_attended(q, k, v)[:, 0], up).chunk(2, 1)
        total = residual + _product(torch.nn.functional.silu(gate) * gated, down)
        recorder.replay(native.current_stream(random.gpu))
        yield normed, total * total.square().mean(1, keepdim=True).rsqrt() * gain


_CHECKS: dict[str, tuple[str, Callable[[_Inputs, FastPaths], Comparisons]]] = {
    "attention": ("tensor-core attention kernel", _attention),
    "linear": ("tensor-core linear kernel", _linear),
    "fusion": ("fused linear kernel", _recorded_step),
    "graphs": ("CUDA graph", _recorded_step),
}
