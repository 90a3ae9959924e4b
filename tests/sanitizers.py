"""Native code under AddressSanitizer and UBSan. As a program, it checks the CPU kernels.

As a pytest plugin, it puts that build of them in place before kvext is imported.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pybind11
from filelock import FileLock

ROOT = Path(__file__).parents[1]
CPU_BUILD = ROOT / "build" / f"{sys.implementation.cache_tag}-sanitized"
CPU_FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CPU_TESTS = ["tests/ops", "tests/integrations/test_paged_cache.py", "tests/test_quantize.py"]


def cmake_build(source, folder, target, *defines):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    tools = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    for command in (
        ["cmake", "-S", source, "-B", folder, "-G", "Ninja", *tools, *defines],
        ["cmake", "--build", folder, "--target", target],
    ):
        with FileLock(f"{folder}.lock"):  # tests run in two processes
            done = subprocess.run(
                command, env=os.environ | {"PATH": path}, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stdout + done.stderr


def run_under_sanitizers(variables, *arguments):
    """Runs tests in a new process, with AddressSanitizer watching torch's heap too."""
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-xqs", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=environment | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def pytest_load_initial_conftests():
    [path] = CPU_BUILD.glob("_cpu*.so")
    spec = importlib.util.spec_from_file_location("kvext.ops._cpu", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from kvext.ops import native

    assert native._cpu.__file__ == str(path)


if __name__ == "__main__":
    cmake_build(
        ROOT, CPU_BUILD, "_cpu", f"-DCMAKE_CXX_FLAGS={CPU_FLAGS}", "-DKVEXT_THIS_CPU_ONLY=1"
    )
    selection = "-m", "not (large or hub or gpu)"
    done = run_under_sanitizers({}, "-p", "tests.sanitizers", *CPU_TESTS, *selection)
    print(done.stdout)
    sys.exit(done.returncode)
