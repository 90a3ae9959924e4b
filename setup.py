"""Builds the native modules with CMake and ninja. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def find_nvcc() -> str | None:
    if os.environ.get("KVEXT_CUDA") == "0" or sys.platform != "linux":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which(str(toolkit / "bin" / "nvcc"))


NVCC = find_nvcc()
TOOLS = {
    "win32": "It needs clang-cl: in the Visual Studio Installer, add 'Desktop development with "
    "C++' and its 'C++ Clang tools for Windows'.",
    "darwin": "It needs Apple's compiler: run xcode-select --install.",
}.get(
    sys.platform,
    "It needs GCC 11 or later, or Clang 14 or later, and Python's headers. On Debian or Ubuntu: "
    "apt install g++ python3-dev.",
)
NEEDS_COMPILER = (
    f"kvext could not be compiled: see the messages above. {TOOLS} To choose a compiler, set CXX."
)
NEEDS_NVCC = (
    f"{NVCC} could not compile kvext's CUDA kernels: see the messages above. They need CUDA 12 or "
    "later, and a GCC that it supports. To install for the CPU alone: KVEXT_CUDA=0 pip install ."
)


def run(command: list[str | Path], remedy: str, quiet: bool = False) -> None:
    if subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode:
        raise CompileError(remedy)


def words_printed_by(*command: str) -> list[str]:
    if not shutil.which(command[0]):
        return []
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def cuda_architectures(nvcc: str) -> str:
    """Return the GPUs to compile for, as CMake spells them.

    Machine code ("-real") serves its whole major version. PTX ("-virtual") serves every later GPU
    too, but the driver must compile it at first use. A bare number gives both.
    """
    if chosen := os.environ.get("CUDAARCHS"):
        return chosen
    versions = words_printed_by("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    known = words_printed_by(nvcc, "--list-gpu-code")
    present = {version.replace(".", "") for version in versions}
    usable = sorted(each for each in present if f"sm_{each}" in known and int(each) >= 80)
    if not usable:
        return "80-real;90"
    return ";".join([*(f"{each}-real" for each in usable), "80-virtual"])


def generator() -> list[str]:
    if sys.platform == "win32" and "CXX" not in os.environ:
        # Visual Studio finds its own clang-cl, headers and linker, with no developer prompt.
        os.environ.pop("CMAKE_GENERATOR", None)  # no other takes a toolset
        # By default it builds for the machine, but an Arm laptop may run an x86-64 Python.
        return ["-T", "ClangCL", "-A", "ARM64" if "arm" in sysconfig.get_platform() else "x64"]
    # An isolated build's tools move each time, so the cached path must not be used.
    return ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"]


class CMakeBuild(build_ext):
    """Builds all the modules in one CMake project, and copies them into the package."""

    def build_extensions(self) -> None:
        # Every kind of install shares it, so that each compiles only what has changed.
        name = sys.implementation.cache_tag
        if compiler := os.environ.get("CXX"):  # CMake never changes a folder's compiler
            name += f"-{zlib.crc32(os.fsencode(compiler)):08x}"
        folder = Path("build", name)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_COMPILE_WARNING_AS_ERROR": os.environ.get("KVEXT_WERROR", "0"),
            "KVEXT_THIS_CPU_ONLY": os.environ.get("KVEXT_THIS_CPU_ONLY", "0"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            # Without this, Visual Studio would put the modules in a folder of their own.
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE": folder.absolute().as_posix(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        configure = ["cmake", "-S", ".", "-B", folder, *generator(), "--log-level=WARNING"]
        build = ["cmake", "--build", folder, "--config", "Release"]
        try:
            # CUDA is configured last and alone, so that a failure names the right compiler.
            run([*configure, *defines, "-DKVEXT_NVCC="], NEEDS_COMPILER, quiet=True)
            if NVCC:
                targets = f"-DCMAKE_CUDA_ARCHITECTURES={cuda_architectures(NVCC)}"
                run([*configure, f"-DKVEXT_NVCC={NVCC}", targets], NEEDS_NVCC, quiet=True)
        except CompileError:
            # CMake would keep to these tools even once the user has installed better ones.
            (folder / "CMakeCache.txt").unlink(missing_ok=True)
            raise
        try:
            run(build, NEEDS_NVCC if NVCC else NEEDS_COMPILER)
        except CompileError:
            # Both modules build at once, so find out whether it is the CPU's that has failed.
            run([*build, "--target", "_cpu"], NEEDS_COMPILER, quiet=True)
            raise

        cpu = Path(self.get_ext_fullpath("kvext.ops._cpu"))
        cpu.parent.mkdir(parents=True, exist_ok=True)
        for stale in cpu.parent.glob(f"_*{cpu.suffix}"):
            stale.unlink()
        for extension in self.extensions:
            module = Path(self.get_ext_fullpath(extension.name))
            shutil.copy(folder / module.name, module)


MODULES = ["_cpu", "_cuda"] if NVCC else ["_cpu"]
setup(
    ext_modules=[Extension(f"kvext.ops.{name}", sources=[]) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
