"""Runs named commands in turn, each in its own process, until a deadline. A stage that fails or
hangs stops no other, and what it prints is on disk as soon as it is printed."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

PASSED = "passed"
TOO_SLOW = "ran out of time"  # It took all that one stage may have.
CUT_SHORT = "was stopped by the deadline"
GRACE_SECONDS = 3  # An interrupted stage has this long to print what it has found.
# Every process that a stage starts inherits this variable, even one that leaves its process group.
_MARK = "KVEXT_STAGE"


class Outcome(NamedTuple):
    name: str
    result: str
    seconds: float


def run(
    stages: Mapping[str, Sequence[str]], folder: Path, deadline: float, most_seconds: float
) -> Iterator[Outcome]:
    """Yield the outcome of each stage that there is time to start, and write its NAME.log.

    `deadline` is a time.time(). So that a stage that hangs leaves time for others, none but the
    last gets more than `most_seconds`.
    """
    for count, (name, command) in enumerate(stages.items(), 1):
        start = time.time()
        if (limit := deadline - start - GRACE_SECONDS) <= 0:
            return
        is_capped = count < len(stages) and most_seconds < limit
        show(f"== {name}\n".encode())
        result = _result(command, folder / f"{name}.log", most_seconds if is_capped else limit)
        if result == TOO_SLOW and not is_capped:
            result = CUT_SHORT
        yield Outcome(name, result, time.time() - start)


def show(text: bytes) -> None:
    """Print at once. A run goes on even if nothing reads its output any more."""
    with contextlib.suppress(OSError):
        while text:
            text = text[os.write(sys.stdout.fileno(), text) :]


def _result(command: Sequence[str], log_path: Path, limit: float) -> str:
    mark = uuid.uuid4().hex
    with log_path.open("wb", buffering=0) as log:
        try:
            process = subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=os.environ | {"PYTHONUNBUFFERED": "1", _MARK: mark},
            )
        except OSError as error:
            return f"could not start ({error})"

        def copy_output() -> None:
            while piece := process.stdout.read(1 << 16):
                log.write(piece)
                show(piece)

        copier = threading.Thread(target=copy_output, daemon=True)
        copier.start()
        try:
            return f"failed with status {status}" if (status := process.wait(limit)) else PASSED
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return TOO_SLOW
        finally:
            _kill_all(process.pid, mark)
            process.wait()
            copier.join(GRACE_SECONDS)
            process.stdout.close()


def _kill_all(pid: int, mark: str) -> None:
    """Kill a stage's process, its descendants, and every other process that has its mark."""
    give_up = time.time() + GRACE_SECONDS  # A process that is stuck in a driver cannot be killed.
    found = []
    with contextlib.suppress(psutil.Error):
        first = psutil.Process(pid)
        found = [first, *first.children(recursive=True)]
    while (found := found or _marked(mark)) and time.time() < give_up:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        found = []


def _marked(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                found.append(process)
    return found
