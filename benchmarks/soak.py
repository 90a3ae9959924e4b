"""Resident memory over many cycles of creating, editing and closing generators."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import psutil

import kvext
from benchmarks.harness.measure import hardware, print_table
from benchmarks.harness.workload import SMOL_135M
from kvext.system import allowance


def cycle(model: kvext.Model, random: np.random.Generator, path: Path) -> None:
    params = kvext.GeneratorParams(model)
    params.set_search_options(do_sample=True, random_seed=int(random.integers(1000)))
    params.set_speculative_options(ngram_size=int(random.integers(3)))
    with kvext.Generator(model, params) as generator:
        generator.append_tokens(random.integers(1000, size=random.integers(8, 40)))
        generator.generate_next_token()
        child = generator.fork()  # left to the garbage collector
        child.rewind_to(random.integers(1, 8))
        child.score([5, 6, 7])
        generator.compact(range(0, generator.token_count(), 2))
        generator.save(path)
    with kvext.Generator.load(model, path) as generator:
        generator.generate_next_token()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--cycles", type=int, default=2000)
    parser.add_argument(
        "--available",
        type=float,
        default=4e8,
        help="bytes of memory that the pool is told it has. With all of a large machine's, "
        "the run would end before idle pages had filled their share",
    )
    options = parser.parse_args()
    model, random, rows = kvext.Model(options.model), np.random.default_rng(0), []
    allowance.available = lambda: int(options.available) - model.cache_stats().reserved_bytes
    with tempfile.TemporaryDirectory() as folder:
        for count in range(1, options.cycles + 1):
            cycle(model, random, Path(folder, "state"))
            if count % max(options.cycles // 8, 1) == 0:
                stats = model.cache_stats()
                sizes = psutil.Process().memory_info().rss, stats.reserved_bytes, stats.used_bytes
                rows.append([str(count), *(f"{size / 1e6:.0f}" for size in sizes)])
    print(f"{options.model} on {hardware()}")
    print_table(["cycles", "resident MB", "pool MB", "used MB"], rows)


if __name__ == "__main__":
    main()
