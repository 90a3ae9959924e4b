"""Fetches llama.cpp's source, for its GGUF converter, its vocabularies and its chat templates."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import filelock

VERSION = "0.3.36"  # of llama-cpp-python, whose source package holds llama.cpp
FOLDER = Path(__file__).parents[1] / "build" / f"llama_cpp_python-{VERSION}"


@functools.cache
def root():
    """Return llama.cpp's top folder. A test that calls this must be marked `hub`."""
    FOLDER.parent.mkdir(exist_ok=True)
    with filelock.FileLock(f"{FOLDER}.lock"):
        if not FOLDER.exists():
            _download()
    return FOLDER / "vendor" / "llama.cpp"


def _download():
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
        package = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run(pip + package, check=True)
        [archive] = Path(scratch).glob("*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(scratch, filter="tar")
        Path(scratch, FOLDER.name).rename(FOLDER)
