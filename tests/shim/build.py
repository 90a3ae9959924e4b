"""Builds the CUDA kernels for the host, as they are or with a planted fault."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pybind11
import torch

from kvext.ops import native
from tests.shim import fake_graph

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / f"{sys.implementation.cache_tag}-shim"
variant_in_use = "plain"


def plant(variant, kernel, source):
    """Make `variant` a build in which `source` replaces that kernel's."""
    path = BUILD / "planted" / variant / f"{kernel}.cu"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != source:
        path.write_text(source)


def build(variant):
    """The path of that variant's module."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    defines = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    for command in (
        ["cmake", "-S", Path(__file__).parent, "-B", BUILD, "-G", "Ninja", *defines],
        ["cmake", "--build", BUILD, "--target", variant],
    ):
        done = subprocess.run(
            command, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    [module] = (BUILD / variant).glob("_cuda*.so")
    return module


@functools.cache
def module(variant):
    path = os.environ.get("KVEXT_SHIM") or build(variant)
    spec = importlib.util.spec_from_file_location(f"{variant}._cuda", path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def queue(device, workspace=None):
    """In place of `native.queue`: the CUDA kernels on CPU tensors, with NaN in their workspace."""
    if fake_graph.calls is not None:
        return fake_graph.Recorder(lambda: queue(device))
    return module(variant_in_use).Queue(
        -1,
        0,
        native.experimental,
        lambda n_bytes: torch.full((n_bytes // 4,), -1, dtype=torch.int32),
    )


def sanitized_pytest(variant, *arguments):
    """Runs tests in a new process, on that variant, with AddressSanitizer watching torch's heap."""
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "KVEXT_SHIM": str(build(variant)),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-xqs", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
