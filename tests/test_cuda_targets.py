"""Which GPUs a build compiles for."""

import os
import runpy
import tomllib

import pytest
import setuptools

from tests.machine_code.__main__ import ARCHITECTURES
from tests.sanitizers import ROOT


@pytest.mark.parametrize(
    ("gpus", "chosen", "expected"),
    [
        ("", None, "80-real;90"),
        ("No devices were found", None, "80-real;90"),
        ("12.0 8.6 8.6", None, "120-real;86-real;80-virtual"),
        ("7.5", None, "80-real;90"),  # It is too old for kvext.
        ("13.0", None, "80-real;90"),  # It is too new for this nvcc.
        ("12.0", "90-real", "90-real"),
    ],
)
def test_a_build_from_source_is_for_the_gpus_present(gpus, chosen, expected, tmp_path, monkeypatch):
    for tool, words in ("nvidia-smi", gpus), ("nvcc", "sm_75 sm_80 sm_86 sm_90 sm_120"):
        (tmp_path / tool).write_text(f"#!/bin/sh\necho {words}")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("CUDAARCHS", chosen or "")
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    assert runpy.run_path(ROOT / "setup.py")["cuda_architectures"]("nvcc") == expected


def test_the_wheel_has_machine_code_for_each_major_version_that_the_report_checks():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    [linux] = settings["overrides"]
    real = {name.removesuffix("-real") for name in linux["environment"]["CUDAARCHS"].split(";")}
    assert real == {str(each // 10 * 10) for each in ARCHITECTURES}
