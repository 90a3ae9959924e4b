"""Everything that only a GPU can prove, in stages. The most telling come first. It needs no network
and installs nothing."""

import os
import sys

from tests.gpu import driver, timings

PYTEST = [sys.executable, "-m", "pytest", "-v", "-rfEs", "--tb=short"]
PYTEST += ["--require-gpu", "-p", "tests.extras"]
REPLAYS = "tests/ops/test_fused_norm_replays.py"
# Each of these stages' tests. `rest` has all the others.
PATHS = {
    "kernels": ["tests/ops", "tests/pretend", "tests/test_self_check.py"],
    "model": [
        "tests/test_cuda_step.py",
        "tests/test_cuda_prefill.py",
        "tests/test_cache_types.py",
        "tests/test_quantize.py",
        "tests/nn",
    ],
    "edits": ["tests/editing", "tests/search"],
}
SMALL = (
    "small or outside_the_pool or past_the_pool or reads_came_first or any_page_size or in_place"
    " or several_batches or several_chunks or rope_append or activations or look_up or any_mix"
)
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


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


def stages(folder):
    timed = timings.stages(folder)
    # A warning of the self-check is a failure here.
    self_check = "import kvext.runtime.device_check as check; print(check.usable_device('cuda'))"
    return {
        "info": [sys.executable, "-m", "kvext", "info"],
        "self-check": [sys.executable, "-W", "error::RuntimeWarning", "-c", self_check],
        "kernels": tests(*PATHS["kernels"], f"--deselect={REPLAYS}"),
        "replays": tests(REPLAYS),
        "model": tests(*PATHS["model"]),
        "headline": timed["headline"],
        "llama3-8b": timed["llama3-8b"],
        **{tool: sanitized(tool) for tool in ("memcheck", "racecheck", "synccheck")},
        "edits": tests(*PATHS["edits"]),
        "rest": tests(*(f"--ignore={path}" for paths in PATHS.values() for path in paths)),
        "threads": [sys.executable, "-m", "benchmarks.threads"],
    }


if __name__ == "__main__":
    os.environ |= ENVIRONMENT
    sys.exit(driver.main("gpu-check", stages, __doc__))
