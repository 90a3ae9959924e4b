"""Everything that only a GPU can prove, in stages. The most telling come first. It needs no network
and installs nothing."""

import os
import sys
from pathlib import Path

import torch

from benchmarks import on_cuda, stages

PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--require-gpu"]
# Each of these stages' tests. `rest` has all the others.
PATHS = {
    "kernels": ["tests/ops", "tests/pretend", "tests/test_self_check.py"],
    "model": [
        "tests/test_cuda_step.py",
        "tests/test_cuda_prefill.py",
        "tests/test_quantize.py",
        "tests/nn",
    ],
    "edits": ["tests/editing", "tests/search"],
}
SMALL = (
    "small or outside_the_pool or past_the_pool or reads_came_first or any_page_size or in_place"
    " or several_batches or several_chunks or rope_append or activations or look_up or any_mix"
)


def tests(*selection):
    # In a worker, so that a test that breaks the CUDA context takes no other with it. In just one,
    # because a test fills the GPU's memory.
    workers = ["-p", "xdist.plugin", "-n", "1", "--max-worker-restart", "20"]
    return [*PYTEST, *workers, "-m", "gpu and not hub", *selection]


def sanitized(tool):
    # Without torch's caching allocator, each tensor is an allocation whose bounds the tool can see.
    return [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
        *("--error-exitcode", "1", "--kernel-name", "kns=kvext"),
        *(*PYTEST, "-m", "gpu and not large", "-k", SMALL, "tests/ops"),
    ]


STAGES = {
    "info": [sys.executable, "-m", "kvext", "info"],
    "kernels": tests(*PATHS["kernels"]),
    "model": tests(*PATHS["model"]),
    "headline": on_cuda.command("headline"),
    "llama3-8b": on_cuda.command("llama3-8b"),
    "edits": tests(*PATHS["edits"]),
    "rest": tests(*(f"--ignore={path}" for paths in PATHS.values() for path in paths)),
    "threads": [sys.executable, "-m", "benchmarks.threads"],
    "memcheck": sanitized("memcheck"),
    "racecheck": sanitized("racecheck"),
}

if __name__ == "__main__":
    names = stages.chosen(STAGES, __doc__)
    if not torch.cuda.is_available():
        sys.exit("gpu-check: there is no CUDA device")
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    sys.exit(not stages.run({name: STAGES[name] for name in names}, Path("build/gpu-check")))
