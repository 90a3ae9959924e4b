"""The commands that run the microbenchmarks on a GPU, with the most useful first.

`make bench-cuda` runs all of them, and `make gpu-check` the first two.
"""

import sys
from pathlib import Path

_OPTIONS = {
    "headline": "--size quick",
    "llama3-8b": "--work step --model llama3-8b",
    "llama3-8b-int4": "--work step --model llama3-8b --quantize int4",
    "many-rows": "--size many-rows",
    "qwen3-30b-a3b": "--work step --model qwen3-30b-a3b",
    "linear": "--work linear",
    "attention": "--work attention queries",
    "copies": "--work copies",
    "phi3-mini": "--work step --model phi3-mini",
    "flex": "--work flex",
}


def stages(folder: Path) -> dict[str, list[str]]:
    micro = [sys.executable, "-m", "benchmarks.micro", "--device", "cuda"]
    return {
        name: [*micro, *options.split(), "--output", str(folder / name)]
        for name, options in _OPTIONS.items()
    }
