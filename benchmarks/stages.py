"""Runs named commands in turn, each in its own process and under a time limit. A stage that fails
or hangs stops no other, and what it printed is on disk as soon as it is printed."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

LIMIT_SECONDS = 470  # under 8 minutes


def chosen(stages: Mapping[str, object], description: str | None) -> list[str]:
    """Those that the command line names, or else all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(stages))
    names: list[str] = parser.parse_args().stages
    for name in names:
        if name not in stages:
            parser.error(f"there is no stage {name!r}: choose from {', '.join(stages)}")
    return names or list(stages)


def run(stages: Mapping[str, Sequence[str]], folder: Path, limit: float = LIMIT_SECONDS) -> bool:
    """Writes NAME.log for each, and a line of summary.txt. Returns whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    lines, all_passed = [], True
    for name, command in stages.items():
        print(f"== {name}", flush=True)
        start = time.monotonic()
        outcome = _outcome(command, folder / f"{name}.log", limit)
        lines.append(f"{name}: {outcome}, in {time.monotonic() - start:.0f} s")
        all_passed &= outcome == "passed"
        with (folder / "summary.txt").open("a") as summary:
            print(time.strftime("%F %T"), lines[-1], file=summary)
    print("== summary", *lines, sep="\n")
    return all_passed


def _outcome(command: Sequence[str], log_path: Path, limit: float) -> str:
    with log_path.open("wb", buffering=0) as log:
        try:
            process = subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # so that its own children can be ended with it
            )
        except OSError as error:
            return f"could not start ({error})"

        def copy_output() -> None:
            while piece := process.stdout.read(1 << 16):
                log.write(piece)
                sys.stdout.buffer.write(piece)
                sys.stdout.flush()

        copier = threading.Thread(target=copy_output)
        copier.start()
        try:
            return f"failed with status {status}" if (status := process.wait(limit)) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            copier.join()
            process.stdout.close()
