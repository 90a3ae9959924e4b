"""Where the time of one decode step goes on the CPU, stage by stage, beside the memory's limit."""

import argparse
import statistics
from collections import defaultdict
from typing import Any

import torch

import kvext
from benchmarks.generation import folder_of
from benchmarks.harness.measure import ReadBandwidth, hardware, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers.engines import Genai, quantize_of

STEPS = 16
SMALL = "small kernels"  # the stages that only pass over a token's activations
Stage = tuple[str, int, float, float]  # its name, its bytes, its seconds, and those spent waiting


def timed_step(engine: Genai) -> list[Stage]:
    """Take a step, and return the stages of its recorded program."""
    stages: list[Stage] = []

    def replay(recorder: Any) -> None:
        stages.extend(recorder.profile(torch.get_num_threads()))

    backend = engine.model.core.runtime.decoder.backend
    backend.replay = replay
    try:
        engine.step()
    finally:
        del backend.replay
    return stages


def outside_the_program(engine: Genai) -> float:
    """Return the seconds that a step spends in Python, sampling included."""
    backend = engine.model.core.runtime.decoder.backend
    inside: list[float] = []
    replay = backend.replay
    backend.replay = lambda recorder: inside.append(seconds(lambda: replay(recorder)))
    try:
        return seconds(engine.step) - sum(inside)
    finally:
        del backend.replay


def profile(model: kvext.Model, context: int, rounds: int, bandwidth: ReadBandwidth) -> None:
    runtime = model.core.runtime
    engine = Genai(kvext, model)
    engine.start(context + 2 * STEPS + 3)
    engine.append(prose(context) % runtime.architecture.vocab_size)
    steps, python, rates = [], [], []
    for _ in range(rounds):
        rates.append(bandwidth())
        engine.rewind(context - 1)
        engine.step()
        steps += [timed_step(engine) for _ in range(STEPS)]
        python += [outside_the_program(engine) for _ in range(STEPS)]

    # Matrices of one size are one row. Each stage counts with its median over the steps.
    rate = statistics.median(rates)
    rows: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for samples in zip(*steps, strict=True):
        names, sizes, times, waits = zip(*samples, strict=True)
        rows[names[0] or SMALL, sizes[0]].append(
            (statistics.median(times), statistics.median(waits))
        )
    kv_bytes = (context + STEPS // 2) * runtime.storage.page_bytes / runtime.rows.page_size
    table = []
    total_bytes = total_time = total_wait = 0.0
    for (name, size), stages in rows.items():
        n_bytes = kv_bytes if name == "attention" else size * len(stages)
        time, wait = map(sum, zip(*stages, strict=True))
        label = f"{name}, {size / 1e3:.0f} kB" if size else name
        table.append([label, str(len(stages)), *_cells(n_bytes, time, wait, rate)])
        total_bytes += n_bytes
        total_time += time
        total_wait += wait
    outside = statistics.median(python)
    table.append(["Python", "", *_cells(0, outside, 0, rate)])
    table.append(["all", "", *_cells(total_bytes, total_time + outside, total_wait, rate)])
    print(f"memory is read at {rate / 1e9:.0f} GB/s")
    print_table(["stage", "number", "MB", "ms", "waiting, ms", "share of the limit"], table)


def _cells(n_bytes: float, time: float, wait: float, rate: float) -> list[str]:
    megabytes = f"{n_bytes / 1e6:.1f}" if n_bytes else ""
    share = f"{n_bytes / rate / time:.0%}" if n_bytes else ""
    return [megabytes, f"{time * 1e3:.2f}", f"{wait * 1e3:.2f}", share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M, help="a Llama-family hub id, or phi3-shape")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--precisions", nargs="+", default=["default", "int8", "int4"])
    parser.add_argument("--contexts", type=int, nargs="+", default=[128])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    bandwidth = ReadBandwidth()
    for precision in options.precisions:
        quantize = quantize_of(precision)
        model = kvext.Model(folder_of(options.model), "cpu", quantize=quantize)
        for context in options.contexts:
            print(f"\n{options.model}, {precision}, at {context} tokens, on {hardware()}")
            profile(model, context, options.rounds, bandwidth)


if __name__ == "__main__":
    main()
