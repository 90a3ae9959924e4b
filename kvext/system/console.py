"""A command's standard streams and signals."""

import contextlib
import errno
import io
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path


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


def is_input_redirected() -> bool:
    """Return whether standard input is a pipe or a socket, or a file that nobody has read from.

    A terminal and the null device are not. Nor is the file of a shell's `while read` loop.
    """
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:  # Another Python program calls us, with a stream of its own.
        return False
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def wait_for_input(seconds: float) -> bool:
    """Wait until standard input has data or has ended. Return False if the time runs out first."""
    descriptor = sys.stdin.fileno()
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):  # This is raised for a closed pipe, and for a file.
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[-2]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        return True
    return bool(select.select([descriptor], [], [], seconds)[0])


def is_in_pipeline() -> bool:
    """Return whether standard input is another program's output, as after a shell's `|`.

    The other case is a pipe that a parent, such as a CI runner, opened and may never use. Only
    Linux can tell the two apart. Elsewhere we take a terminal as the sign of a shell's command.
    """
    if sys.platform != "linux":
        return sys.stderr.isatty()
    pipe = f"pipe:[{os.fstat(sys.stdin.fileno()).st_ino}]"
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has ended, or is another user's.
            is_in_our_session = os.getsid(int(process.name)) == os.getsid(0)
            if is_in_our_session and os.readlink(process / "fd" / "1") == pipe:
                return True
    return False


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
