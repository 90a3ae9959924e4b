"""Runs the microbenchmarks, and prints each result and adds it to micro.json as it comes.
At the end it draws micro.png."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import measure
from benchmarks.micro import attention, copies, linear, queries, report, step
from benchmarks.micro.harness import Harness, Result
from benchmarks.micro.pool import Pool, Shape
from tests.random_models import LLAMA3_8B, PHI3_MINI, QWEN3_30B_A3B

TINY = {"vocab_size": 1000, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


class Size(NamedTuple):
    batches: Sequence[int]
    contexts: Sequence[int]
    head_dims: Sequence[int]
    groups: Sequence[int]
    matrices: Sequence[tuple[int, int]]  # outputs and inputs
    token_counts: Sequence[int]
    models: dict[str, dict[str, Any]]
    rounds: int
    cache_bytes: int = 512 << 20
    steps: step.Sizes = step.FULL
    query_context: int = 1000
    query_counts: Sequence[int] = (8, 64, 512)


SIZES = {
    "full": Size(
        [1, 16, 256],
        [128, 4096, 32768, 131072],
        [64, 96, 128],
        [1, 4, 8],
        [(4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (128256, 4096)],
        [1, 2, 4, 8, 16, 32, 64, 256],  # The last shows whether cuBLAS is the right choice there.
        {"phi3-mini": PHI3_MINI, "llama3-8b": LLAMA3_8B, "qwen3-30b-a3b": QWEN3_30B_A3B},
        7,
    ),
    "quick": Size([16], [4096], [128], [1, 4, 8], [(28672, 4096)], [1, 8, 32, 64], {}, 5),
    "many-rows": Size([256], [512], [128, 256], [4], [], [], {}, 5),
    "tiny": Size(
        [2],
        [128],
        [64],
        [4],
        [(96, 64)],
        [2],
        {
            "phi3-tiny": PHI3_MINI | TINY,
            "llama-tiny": LLAMA3_8B | TINY,
            "experts-tiny": QWEN3_30B_A3B | TINY | TINY_EXPERTS,
        },
        1,
        1 << 20,
        step.Sizes(context=64, row_counts=[3, 9], prefill=80),
        query_context=40,
        query_counts=[4],
    ),
}


WORKS = ("attention", "copies", "queries", "linear", "step", "flex")


def _results(harness: Harness, options: argparse.Namespace) -> Iterator[Result]:
    size, works = SIZES[options.size], set(options.work)
    for shape in itertools.starmap(
        Shape, itertools.product(size.batches, size.contexts, size.head_dims)
    ):
        # FlexAttention compiles for seconds at each shape, so it runs at one group and head size.
        has_flex = "flex" in works and shape.head_dim == 128
        if shape.n_bytes <= options.max_gb * 1e9 and (has_flex or works & {"attention", "copies"}):
            pool = Pool(shape, options.device)
            if "attention" in works:
                yield from attention.measure(harness, pool, size.groups, with_flex=False)
                yield from attention.measure_int8(harness, pool)
            if "attention" in works and shape.batch > 1:
                yield from attention.measure_ragged(harness, pool)
            if has_flex:
                yield from attention.measure(harness, pool, [4], with_flex=True)
            if "copies" in works:
                yield from copies.measure(harness, pool)
            if "attention" in works and shape.batch > 1:
                yield from attention.measure_shared(harness, pool, size.groups)
            del pool
    if "queries" in works:
        yield from queries.measure(harness, size.query_context, size.query_counts)
    for n_outputs, n_inputs in size.matrices if "linear" in works else ():
        yield from linear.measure(harness, n_outputs, n_inputs, size.token_counts)
    if "step" in works and not options.kernels_only:
        for name in [options.model] if options.model else size.models:
            yield from step.measure(harness, name, size.models[name], options.quantize, size.steps)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.micro", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--size", default="full", choices=SIZES)
    parser.add_argument("--max-gb", type=float, default=16, help="skip cases with more K/V")
    parser.add_argument("--kernels-only", action="store_true", help="skip the whole models")
    parser.add_argument("--work", nargs="+", default=WORKS[:-1], choices=WORKS)
    parser.add_argument("--model", help="of the size's whole models, only this one")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="the whole models' weights")
    parser.add_argument("--output", type=Path, default=Path("build/micro"))
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: pass --device cpu")

    size, results = SIZES[options.size], list[Result]()
    if options.model and options.model not in size.models:
        parser.error(f"--model is {options.model}, but this size has {list(size.models)}")
    harness = Harness(options.device, size.rounds, size.cache_bytes)
    hardware, copy_rate = measure.hardware(options.device), harness.copy_bandwidth()
    print(f"{hardware}; a plain copy moves {copy_rate:.1f} GB/s", report.HEADER, sep="\n")
    options.output.mkdir(parents=True, exist_ok=True)
    for result in _results(harness, options):
        results.append(result)
        report.show(result, copy_rate)
        report.save(options.output / "micro.json", results, hardware, copy_rate)
    report.plot(options.output / "micro.png", results, hardware, copy_rate)


if __name__ == "__main__":
    main()
