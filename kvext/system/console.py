"""A command's standard streams and signals."""

import errno
import io
import os
import signal
import sys
from collections.abc import Callable


def prepare_streams() -> None:
    """Give each closed standard stream the null device and, on Windows, make them all UTF-8."""
    # We open them in order, so that each takes its own descriptor, and no file of ours gets that.
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        # A pipe or file would get the ANSI code page, which lacks most of what a model can write.
        for stream in sys.stdin, sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def has_lost_reader(error: Exception) -> bool:
    """Return whether the error comes from writing to a pipe whose reader has closed it."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def on_stop_signals(stop: Callable[[], None]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        numbers.append(signal.SIGBREAK)  # the only one that a parent can send to one process
    for number in numbers:
        signal.signal(number, lambda *_: stop())
