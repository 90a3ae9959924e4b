"""Checks each contender's result, then times them in turn with cold caches."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from benchmarks.measure import seconds
from kvext.ops import native

Call = Callable[[], object]
OURS, EXPERIMENTAL = "kvext", "kvext, experimental"


@dataclass
class Result:
    work: str
    case: dict[str, int | str]
    n_bytes: int  # that must be read and written
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # of peers

    def gb_per_second(self, contender: str) -> float:
        return self.n_bytes / self.microseconds[contender] / 1e3


@contextlib.contextmanager
def experimental(is_on: bool) -> Iterator[None]:
    before, native.experimental = native.experimental, is_on
    try:
        yield
    finally:
        native.experimental = before


class Harness:
    def __init__(self, device: str, rounds: int, cache_bytes: int) -> None:
        """`cache_bytes` must exceed the last level of cache."""
        self.device, self.rounds = device, rounds
        self.is_cuda = device != "cpu"
        self._flush = torch.zeros(cache_bytes // 4, device=device)

    def flavours(self) -> dict[str, bool]:
        """Our contenders, and whether each has tensor cores and graphs."""
        return {OURS: False, EXPERIMENTAL: True} if self.is_cuda else {OURS: False}

    def compare(
        self,
        result: Result,
        makers: Mapping[str, Callable[[], Call]],
        check: Callable[[object], None],
    ) -> Result:
        """A maker prepares a contender's call. A peer that fails is noted; ours raises."""
        calls = {}
        for name, make in makers.items():
            try:
                call = make()
                check(call())
                calls[name] = call
            except Exception as error:
                if name.startswith(OURS):
                    raise
                result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        times = [[self._time(call) for call in calls.values()] for _ in range(self.rounds)]
        for name, own in zip(calls, zip(*times, strict=True), strict=True):
            result.microseconds[name] = statistics.median(own) * 1e6
        return result

    def copy_bandwidth(self) -> float:
        """GB/s of a plain copy on the device, read plus written."""
        source = torch.ones(2 * len(self._flush), device=self.device)
        target = torch.zeros_like(source)
        times = [self._time(lambda: target.copy_(source)) for _ in range(3 * self.rounds)]
        return 2 * source.nbytes / statistics.median(times) / 1e9

    def _time(self, call: Call) -> float:
        # Reading leaves no dirty lines for the contender to write back. On a GPU it also keeps the
        # stream busy while the host makes the call, so that launch time is not counted.
        self._flush.sum()
        if not self.is_cuda:
            return seconds(call)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
