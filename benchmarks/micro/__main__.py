"""Runs the microbenchmarks, prints a table, and writes micro.json and micro.png."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import measure
from benchmarks.micro import attention, copies, report, step
from benchmarks.micro.harness import Harness, Result
from benchmarks.micro.pool import Pool, Shape
from benchmarks.random_models import LLAMA3_8B, PHI3_MINI

TINY = {"vocab_size": 1000, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


class Size(NamedTuple):
    batches: Sequence[int]
    contexts: Sequence[int]
    head_dims: Sequence[int]
    groups: Sequence[int]
    models: dict[str, dict[str, Any]]
    rounds: int
    cache_bytes: int = 512 << 20


SIZES = {
    "full": Size(
        [1, 16, 256],
        [128, 4096, 32768, 131072],
        [64, 96, 128],
        [1, 4, 8],
        {"phi3-mini": PHI3_MINI, "llama3-8b": LLAMA3_8B},
        7,
    ),
    "quick": Size([16], [4096], [128], [1, 4, 8], {}, 5),
    "tiny": Size(
        [2],
        [128],
        [64],
        [4],
        {"phi3-tiny": PHI3_MINI | TINY, "llama-tiny": LLAMA3_8B | TINY},
        1,
        1 << 20,
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.micro", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--size", default="full", choices=SIZES)
    parser.add_argument("--max-gb", type=float, default=16, help="skip cases with more K/V")
    parser.add_argument("--kernels-only", action="store_true", help="skip the whole models")
    parser.add_argument("--output", type=Path, default=Path("build/micro"))
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: pass --device cpu")

    size, results = SIZES[options.size], list[Result]()
    harness = Harness(options.device, size.rounds, size.cache_bytes)
    copy_rate = harness.copy_bandwidth()
    for shape in itertools.starmap(
        Shape, itertools.product(size.batches, size.contexts, size.head_dims)
    ):
        if shape.n_bytes <= options.max_gb * 1e9:
            pool = Pool(shape, options.device)
            with_flex = harness.is_cuda and options.size == "full"
            results += attention.measure(harness, pool, size.groups, with_flex)
            results += copies.measure(harness, pool)
            del pool
    for name, config in {} if options.kernels_only else size.models.items():
        results += step.measure(harness, name, config)

    hardware = measure.hardware(options.device)
    print(f"{hardware}; a plain copy moves {copy_rate:.1f} GB/s")
    report.show(results, copy_rate)
    options.output.mkdir(parents=True, exist_ok=True)
    report.save(options.output / "micro.json", results, hardware, copy_rate)
    report.plot(options.output / "micro.png", results, hardware, copy_rate)


if __name__ == "__main__":
    main()
