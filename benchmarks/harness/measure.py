"""Timing side by side, and the machine's limits."""

import ctypes
import functools
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kvext.ops import native, queues
from kvext.system.memory import reserve


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(contenders: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    """Each contender's median result. They take turns, so that drift in the machine hits all."""
    results: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            results[name].append(contender())
    return {name: statistics.median(values) for name, values in results.items()}


class ReadBandwidth:
    """Call it for the bytes a second at which torch's threads read memory that no cache holds."""

    def __init__(self, n_bytes: int = 1 << 30) -> None:
        self._memory = reserve(n_bytes).view(torch.float32).fill_(1)

    def __call__(self) -> float:
        # The better of torch's sum and one huge matrix-vector product: neither wins everywhere.
        panels = self._memory.view(-1, 1024, native.PANEL_WIDTH)
        x, out = torch.ones(1, 1024), torch.empty(1, len(panels) * native.PANEL_WIDTH)
        readers = self._memory.sum, lambda: queues.queue(x.device).linear(out, x, panels, None)
        return self._memory.nbytes / min(seconds(read) for read in readers)


@functools.cache
def _spin() -> Any:
    root, header = Path(__file__).parents[2], native.instruction_set.removesuffix("vnni")
    flags = (
        f"-std=c++17 -O2 -march=native -mtune=generic -fopenmp -shared -fPIC -I{root}/csrc".split()
    )
    flags.append(f'-DKVEXT_SIMD_HEADER="cpu/simd/{header}.h"')
    built = root / "build" / "peak.so"
    subprocess.run(["c++", *flags, Path(__file__).with_name("peak.cpp"), "-o", built], check=True)
    spin = ctypes.CDLL(str(built)).spin
    spin.restype = ctypes.c_double
    return spin


def arithmetic_rate(is_integer: bool = False) -> float:
    """The most operations a second that torch's threads can do, in float32 or 16-bit integers."""
    spin, start = _spin(), time.perf_counter()
    n_operations: float = spin(is_integer, torch.get_num_threads(), 30_000_000)
    return n_operations / (time.perf_counter() - start)


def hardware(device: str = "cpu") -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = name[1] if name else platform.machine()
    return f"{processor}, {native.instruction_set}, {torch.get_num_threads()} threads"


def new_plot(x_label: str, y_label: str) -> tuple[Any, Any]:
    """Against a length that doubles."""
    from matplotlib.figure import Figure  # Most benchmarks plot nothing, and run without it.

    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return figure, axes


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(cells)} |")
