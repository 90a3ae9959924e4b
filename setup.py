"""Builds the native modules with CMake and ninja. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_nvcc() -> str | None:
    if os.environ.get("KVEXT_CUDA") == "0":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which(str(toolkit / "bin" / "nvcc"))


NVCC = find_nvcc()


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        # One folder for every kind of build, so that each compiles only what has changed.
        folder = Path("build", f"{sys.implementation.cache_tag}-{'cuda' if NVCC else 'cpu'}")
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_COMPILE_WARNING_AS_ERROR": os.environ.get("KVEXT_WERROR", "0"),
            # An isolated build's tools move each time, so the cached paths must not be used.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if NVCC:
            settings["CMAKE_CUDA_COMPILER"] = NVCC
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        configure = ["cmake", "-S", ".", "-B", folder, "-G", "Ninja", "--log-level=WARNING"]
        subprocess.run([*configure, *defines], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["cmake", "--build", folder], check=True)

        package = Path(self.get_ext_fullpath("kvext.ops._cpu")).parent
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("_*.so"):
            stale.unlink()
        for module in folder.glob("_*.so"):
            shutil.copy(module, package)


setup(
    ext_modules=[
        Extension(f"kvext.ops.{name}", sources=[]) for name in ["_cpu"] + ["_cuda"] * bool(NVCC)
    ],
    cmdclass={"build_ext": CMakeBuild},
)
