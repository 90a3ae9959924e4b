"""The microbenchmarks on a GPU, in stages. The most telling come first."""

import sys
from pathlib import Path

from benchmarks import gpu_run

_OPTIONS = {
    "headline": "--size quick",
    "llama3-8b": "--work step --model llama3-8b",
    "llama3-8b-int4": "--work step --model llama3-8b --quantize int4",
    "many-rows": "--size many-rows",
    "qwen3-30b-a3b": "--work step --model qwen3-30b-a3b",
    "linear": "--work linear",
    "attention": "--work attention",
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


if __name__ == "__main__":
    sys.exit(gpu_run.main("bench-cuda", stages, __doc__))
