"""Compares CUDA's fast paths with torch, once for each device, and turns off any that disagrees.

The references are products and sums of small tensors, so cuBLAS need not start, and neither TF32
nor torch's random state comes into it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvext.ops import blocks, native
from kvext.ops.native import FastPaths

Comparisons = Iterator[tuple[Tensor, Tensor]]  # each result, and what torch gives

_NARROW_TYPES = (torch.float16, torch.bfloat16)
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
            failures = {path: _failure(gpu, path) for path in FastPaths._fields}
            _found[gpu] = FastPaths(*(not failure for failure in failures.values()))
            for failure in filter(None, failures.values()):
                warnings.warn(failure, RuntimeWarning, stacklevel=2)
    return _found[gpu]


def _failure(gpu: torch.device, path: str) -> str | None:
    name, compare = _CHECKS[path]
    try:
        comparisons = compare(_Inputs(gpu), native.PLAIN._replace(**{path: True}))
        errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in comparisons]
        if (error := torch.stack(errors).max().item()) <= _MOST_ERROR:
            return None
        problem = f"differs from torch by {error:.2g} of the largest value"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as raised:
        problem = f"failed ({raised})"
    return (
        f"kvext's {name} {problem} on {gpu} ({torch.cuda.get_device_name(gpu)}), "
        "so a slower path is taken in its place"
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


def _attention(random: _Inputs, fast: FastPaths) -> Comparisons:
    queue, length = (
        native.cuda_queue(random.gpu, fast),
        600,
    )  # long enough for both stages of a copy
    table, lengths = random.ints(0)[None], random.ints(length)
    longest = random(2, 1, 1, length, 128)
    for dtype in _NARROW_TYPES:
        for head_dim in (64, 96, 128):
            q, (k, v) = random(1, 9, head_dim, dtype=dtype), longest[..., :head_dim].to(dtype)
            out = torch.empty_like(q)
            queue.attention(out, None, q, k, v, table, lengths, None, None, 0.25, 0, None)
            yield out, _product((_product(q, k[0, 0]) * 0.25).softmax(2), v[0, 0].T)


def _linear(random: _Inputs, fast: FastPaths) -> Comparisons:
    queue, weight = native.cuda_queue(random.gpu, fast), random.on_host(64, 160)
    mixed = blocks.quantized(native.cpu_queue(1), blocks.zeros, weight, 32, is_table=False)
    mixed, widened = mixed.to(random.gpu), random(64, 160)
    queue.look_up(widened, mixed, random.ints(*range(64)), 1)
    for dtype in _NARROW_TYPES:
        for n_tokens in (3, 11):
            x = random(n_tokens, 160, dtype=dtype)
            for weights in (widened.to(dtype), mixed):
                out = random(n_tokens, 64)
                queue.linear(out, x, weights, None)
                yield out, _product(x, widened)


def _recorded_mlp(random: _Inputs, fast: FastPaths) -> Comparisons:
    x, residual, up, down, gain = (
        random(*shape) for shape in [(3, 96), (3, 96), (64, 96), (96, 32), (96,)]
    )
    gates, activated, update, normed = (random(3, width) for width in (64, 32, 96, 96))
    counter = random.ints(0)
    recorder = native.cuda_recorder(random.gpu, fast, native.Workspace(random.gpu), counter)
    recorder.linear(gates, x, up, None)
    recorder.activate(activated, gates, "gated_silu", 0)
    recorder.linear(update, activated, down, None)
    recorder.norm(normed, update, residual, gain, None, 0, False)
    for _ in range(3):  # the second run builds the graph, and the third takes it again
        x.copy_(random(3, 96))
        gate, gated = _product(x, up).chunk(2, 1)
        total = residual + _product(torch.nn.functional.silu(gate) * gated, down)
        recorder.replay(native.current_stream(random.gpu))
        yield normed, total * total.square().mean(1, keepdim=True).rsqrt() * gain


_CHECKS: dict[str, tuple[str, Callable[[_Inputs, FastPaths], Comparisons]]] = {
    "attention": ("tensor-core attention kernel", _attention),
    "linear": ("tensor-core linear kernel", _linear),
    "fusion": ("fused linear kernel", _recorded_mlp),
    "graphs": ("CUDA graph", _recorded_mlp),
}
