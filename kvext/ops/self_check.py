"""Compares CUDA's kernels with the CPU's, once for each device.

A fast path that disagrees is turned off. If the plain kernels disagree, the device is not used.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from kvext.errors import CacheFullError, InputError
from kvext.ops import check_cases, native
from kvext.ops.check_cases import Results, Side
from kvext.ops.native import FastPaths

_MOST_ERROR = 0.02  # as a fraction of the largest value; it allows several roundings to bfloat16

_Case = Callable[[Side], Results]
_PLAIN_CASES: dict[str, _Case] = {
    "plain attention kernel": check_cases.attention,
    "masked attention kernel": check_cases.masked_attention,
    "plain linear kernel": check_cases.linear,
    "plain decode step": check_cases.recorded_step,
    "writing of pages": check_cases.page_writes,
    "routing of experts": check_cases.routing,
    "sampling": check_cases.sampling,
    "recurrent layer": check_cases.recurrence,
}
_FAST_CASES: dict[str, tuple[str, _Case]] = {
    "attention": ("tensor-core attention kernel", check_cases.attention),
    "linear": ("tensor-core linear kernel", check_cases.linear),
    "fusion": ("fused linear kernel", check_cases.recorded_step),
    "graphs": ("CUDA graph", check_cases.recorded_step),
}

# For each device that has been checked: the paths that it may take, or why it cannot be used.
_found: dict[torch.device, FastPaths | str] = {}
_lock = threading.Lock()


class UnusableDeviceError(InputError):
    """There is a GPU, but kvext cannot give correct results on it."""


def fast_paths(gpu: torch.device) -> FastPaths:
    """Return the paths that the device may take. The first call checks them."""
    if gpu not in _found:
        if torch.cuda.is_current_stream_capturing():  # The check would break the caller's capture.
            return native.PLAIN
        with _lock, torch.inference_mode():
            if gpu not in _found:
                _check(gpu)
    found = _found[gpu]
    if isinstance(found, str):
        raise UnusableDeviceError(
            f"kvext cannot use {gpu} ({torch.cuda.get_device_name(gpu)}): {found}"
        )
    return found


def is_ruled_out(gpu: torch.device) -> bool:
    """Return whether the device is known to be unusable. Nothing runs on it to find out."""
    return isinstance(_found.get(gpu), str) or native.old_driver() is not None


def keep_to(gpu: torch.device, fast: FastPaths, problems: Sequence[str]) -> None:
    """Limit the device to these fast paths, and warn of each problem that ruled out another."""
    _found[gpu] = fast
    for problem in problems:
        place = f"{gpu} ({torch.cuda.get_device_name(gpu)})"
        message = f"kvext's {problem} on {place}, so a slower path is taken in its place"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def rule_out(gpu: torch.device, reason: str) -> None:
    """Make every later use of the device raise."""
    _found[gpu] = reason


def disagreement(on_gpu: Iterable[Tensor], on_cpu: Iterable[Tensor]) -> str | None:
    """Return how the GPU's results go wrong, or None if they match the CPU's."""
    expected = [result.float() for result in on_cpu]
    try:
        found = [result.float().cpu() for result in on_gpu]
    except (torch.OutOfMemoryError, CacheFullError):  # The next use will check again.
        raise
    except RuntimeError as raised:
        return f"failed ({str(raised).splitlines()[0]})"
    pairs = zip(found, expected, strict=True)
    errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]
    error = torch.stack(errors).max().item()
    if error <= _MOST_ERROR:  # NaN fails this test.
        return None
    return f"differs from the CPU's by {error:.2g} of the largest value"


def _check(gpu: torch.device) -> None:
    def problem_of(case: _Case, fast: FastPaths) -> str | None:
        def on_gpu() -> Results:  # Making the inputs can fail too.
            yield from case(Side(gpu, fast))

        return disagreement(on_gpu(), case(Side(torch.device("cpu"))))

    if advice := native.old_driver():
        return rule_out(gpu, advice)
    for name, case in _PLAIN_CASES.items():
        if problem := problem_of(case, native.PLAIN):
            return rule_out(gpu, f"its {name} {problem}")

    # Each path is tried together with those that have passed, as a model will run them.
    fast = native.PLAIN
    problems = []
    for path, (name, case) in _FAST_CASES.items():
        tried = fast._replace(**{path: True})
        problem = problem_of(case, tried)
        if not problem:
            fast = tried
        elif problem_of(check_cases.routing, native.PLAIN):
            # After an illegal address, every later CUDA call of the process fails.
            return rule_out(gpu, f"its {name} {problem}, and nothing has run on it since")
        else:
            problems.append(f"{name} {problem}")
    keep_to(gpu, fast, problems)
