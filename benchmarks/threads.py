"""Prefill and decode on 1 to 16 threads, at Phi-3-mini's shape. It needs no network."""

import argparse
import os
from functools import partial

import numpy as np
import torch

from benchmarks.harness.measure import ReadBandwidth, hardware, medians, print_table, seconds
from benchmarks.peers import engines
from benchmarks.peers.engines import Genai, Recipe
from tests import random_models

PROMPT, STEPS = np.arange(128, dtype=np.int32), 8


def prefill(engine: Genai) -> float:
    engine.start(len(PROMPT) + STEPS + 2)
    return len(PROMPT) / seconds(partial(engine.append, PROMPT))


def decode(engine: Genai) -> float:
    engine.step()  # its logits are known
    return STEPS / sum(seconds(engine.step) for _ in range(STEPS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, n_cores = parser.parse_args().rounds, len(os.sched_getaffinity(0))
    folder = random_models.write("phi3-shape", random_models.PHI3_MINI_AS_LLAMA)
    loaded = {
        kind: engines.load(Recipe("kvext", kind, folder), n_cores) for kind in ("default", "int4")
    }
    races = {
        f"{kind} {work.__name__}, tokens/s": partial(work, engine)
        for kind, engine in loaded.items()
        for work in (prefill, decode)
    }
    bandwidth, rows = ReadBandwidth(), []
    races["memory, GB/s"] = lambda: bandwidth() / 1e9
    print(hardware())
    for n_threads in (n for n in (1, 2, 4, 8, 16) if n <= n_cores):
        torch.set_num_threads(n_threads)
        rows.append([str(n_threads), *(f"{x:.0f}" for x in medians(races, rounds).values())])
    print_table(["threads", *races], rows)


if __name__ == "__main__":
    main()
