"""Builds the CUDA kernels for the host, as they are or with a planted fault."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

from tests.sanitizers import ROOT, cmake_build, run_under_sanitizers

BUILD = ROOT / "build" / f"{sys.implementation.cache_tag}-shim"


def plant(variant, kernel, source):
    """Make `variant` a build in which `source` replaces that kernel's."""
    path = BUILD / "planted" / variant / f"{kernel}.cu"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != source:
        path.write_text(source)


def build(variant):
    """The path of that variant's module."""
    cmake_build(Path(__file__).parent, BUILD, variant)
    [module] = (BUILD / variant).glob("_cuda*.so")
    return module


@functools.cache
def module(variant):
    path = os.environ.get("KVEXT_SHIM") or build(variant)
    spec = importlib.util.spec_from_file_location(f"{variant}._cuda", path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def sanitized_pytest(variant, *arguments):
    return run_under_sanitizers({"KVEXT_SHIM": str(build(variant))}, *arguments)
