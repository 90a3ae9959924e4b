"""The microbenchmarks on a GPU, in stages. The most telling come first."""

import sys
from pathlib import Path

import torch

from benchmarks import stages

FOLDER = Path("build/micro")
STAGES = {
    "headline": "--size quick",
    "llama3-8b": "--work step --model llama3-8b",
    "llama3-8b-int4": "--work step --model llama3-8b --quantize int4",
    "linear": "--work linear",
    "attention": "--work attention",
    "copies": "--work copies",
    "phi3-mini": "--work step --model phi3-mini",
    "flex": "--work flex",
}


def command(stage: str) -> list[str]:
    options = f"--device cuda {STAGES[stage]} --output {FOLDER / stage}"
    return [sys.executable, "-m", "benchmarks.micro", *options.split()]


if __name__ == "__main__":
    names = stages.chosen(STAGES, __doc__)
    if not torch.cuda.is_available():
        sys.exit("bench-cuda: there is no CUDA device")
    sys.exit(not stages.run({name: command(name) for name in names}, FOLDER))
