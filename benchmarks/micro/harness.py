"""Checks each contender's result, then times them in turn with cold caches."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from benchmarks.harness.measure import seconds
from kvext.ops import devices, native, queues

Call = Callable[[], object]
OURS, PLAIN = "kvext", "kvext, plain"


@dataclass
class Result:
    work: str
    case: dict[str, int | str]
    n_bytes: int  # that must be read and written
    peer_bytes: dict[str, int] = field(default_factory=dict)  # where a peer's differ
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # of peers
    n_tokens: int = 0  # that a whole model computes

    def gb_per_second(self, contender: str) -> float:
        return self.peer_bytes.get(contender, self.n_bytes) / self.microseconds[contender] / 1e3


class Harness:
    def __init__(self, device: str, rounds: int, cache_bytes: int) -> None:
        """`cache_bytes` must exceed the last level of cache."""
        self.device, self.rounds = device, rounds
        self.is_cuda = device != "cpu"
        self._flush = torch.zeros(cache_bytes // 4, device=device)

    def queues(self) -> dict[str, native.Kernels]:
        """Our contenders: the default, and on CUDA what a failed self-check would leave."""
        device = devices.choose_device(self.device)
        plain = {PLAIN: native.cuda_queue(device, native.PLAIN)} if self.is_cuda else {}
        return {OURS: queues.queue(device)} | plain

    def compare(
        self,
        result: Result,
        makers: Mapping[str, Callable[[], Call]],
        check: Callable[[object], None],
        is_whole_call: bool = False,
    ) -> Result:
        """A maker prepares a contender's call. A peer that fails is noted; ours raises.
        With `is_whole_call`, the host's time counts as well as the device's."""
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
        times = [
            [self._time(call, is_whole_call) for call in calls.values()] for _ in range(self.rounds)
        ]
        for name, own in zip(calls, zip(*times, strict=True), strict=True):
            result.microseconds[name] = statistics.median(own) * 1e6
        return result

    def copy_bandwidth(self) -> float:
        """GB/s of a plain copy on the device, read plus written."""
        source = torch.ones(2 * len(self._flush), device=self.device)
        target = torch.zeros_like(source)
        times = [self._time(lambda: target.copy_(source)) for _ in range(3 * self.rounds)]
        return 2 * source.nbytes / statistics.median(times) / 1e9

    def _time(self, call: Call, is_whole_call: bool = False) -> float:
        # Reading leaves no dirty lines for the contender to write back. On a GPU it also keeps the
        # stream busy while the host makes the call, so that launch time is not counted.
        self._flush.sum()
        if self.is_cuda and is_whole_call:
            torch.cuda.synchronize()
        if not self.is_cuda or is_whole_call:
            return seconds(call)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
