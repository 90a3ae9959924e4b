"""Servers in processes of their own, on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import httpx

from benchmarks.harness.earlier import HERE


class Running(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextlib.contextmanager
def running(*command: Any) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with _log() as log, subprocess.Popen(arguments, stderr=log) as process:
        try:
            while not _is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.2)
            yield Running(url, process)
        finally:
            process.terminate()


@contextlib.contextmanager
def _log() -> Iterator[IO[str]]:
    """Collect a server's standard error, and print all of it but the lines for requests."""
    with tempfile.TemporaryFile("w+") as file:
        try:
            yield file
        finally:
            file.seek(0)
            sys.stderr.writelines(line for line in file if not line.startswith("127.0.0.1 "))


def kvext_serve(*arguments: Any, root: Path = HERE) -> contextlib.AbstractContextManager[Running]:
    """Run the server of the checkout at `root`."""
    python = "env", f"PYTHONPATH={root}", sys.executable, "-P"
    return running(*python, "-m", "kvext", "serve", "--device=cpu", *arguments)


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False
