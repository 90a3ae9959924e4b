"""One visit to a machine with a GPU, which may be bare and lent for only minutes.

It builds the native modules or reuses earlier ones, and runs stages until a deadline. It leaves an
archive of the logs and the modules, and a summary that says how to go on. It cannot import kvext,
which may not be built yet.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import signal
import sys
import sysconfig
import tarfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks import stages
from benchmarks.stages import OUT_OF_TIME, PASSED, Outcome

ROOT = Path(__file__).parents[1]
MODULES = ROOT / "kvext" / "ops"
BUILD = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
DEADLINE_SECONDS = 570  # This fits a command of ten minutes.
_PACKING_SECONDS = 5
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")

# Given the folder that will be archived, it returns each stage's command, in their order.
Stages = Callable[[Path], Mapping[str, Sequence[str]]]


def main(target: str, stages_in: Stages, description: str | None) -> int:
    """Run the stages that the command line names, or else all. `target` is the Makefile's."""
    options = _options(target, list(stages_in(Path())), description)
    deadline = psutil.Process().create_time() + options.deadline - _PACKING_SECONDS
    if not (architecture := _architecture(needs_a_gpu=bool(options.stages))):
        sys.exit(f"{target}: there is no CUDA device")
    os.environ["CUDAARCHS"] = architecture
    for each in signal.SIGTERM, signal.SIGHUP:  # These end a run as Ctrl-C does.
        signal.signal(each, signal.default_int_handler)

    archive, folder = options.out / f"{target}.tar.gz", options.out / target
    folder.mkdir(parents=True, exist_ok=True)
    if (earlier := options.reuse or archive).exists():
        with tarfile.open(earlier) as opened:
            opened.extractall(options.out, filter="data")
    commands = stages_in(folder)
    outcomes: list[Outcome] = []

    def write_summary() -> str:
        text = _summary(target, ["build", *options.stages], outcomes, folder, archive)
        (options.out / "summary.txt").write_text(text)
        return text

    try:
        outcomes += _build(folder, architecture, deadline)
        if outcomes and outcomes[0].result == PASSED:
            chosen = {name: commands[name] for name in options.stages}
            for outcome in stages.run(chosen, folder, deadline, options.deadline / 2):
                outcomes.append(outcome)
                write_summary()  # in case this process is killed outright
    except KeyboardInterrupt:
        print("== interrupted")
    print("== summary", write_summary(), sep="\n", end="")
    with tarfile.open(archive, "w:gz", compresslevel=1) as opened:
        opened.add(folder, target)
    shutil.rmtree(folder)
    return int(sum(outcome.result == PASSED for outcome in outcomes) <= len(options.stages))


def _options(target: str, names: list[str], description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=target, description=description)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(["build", *names]))
    parser.add_argument("--deadline", type=int, default=DEADLINE_SECONDS, metavar="SECONDS")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / target, metavar="FOLDER")
    parser.add_argument("--reuse", type=Path, metavar="ARCHIVE", help="of an earlier run")
    options = parser.parse_args()
    for name in options.stages:
        if name not in ("build", *names):
            parser.error(f"there is no stage {name!r}: choose from build, {', '.join(names)}")
    if options.deadline < (least := 2 * _PACKING_SECONDS):
        parser.error(f"the deadline is {options.deadline} seconds, but must be at least {least}")
    if options.reuse and not (options.reuse.is_file() and _is_archive_of(target, options.reuse)):
        parser.error(f"{options.reuse} is not an archive that {target} has left")
    # Every run starts with the build.
    options.stages = [name for name in dict.fromkeys(options.stages or names) if name != "build"]
    return options


def _is_archive_of(target: str, path: Path) -> bool:
    try:
        with tarfile.open(path) as opened:
            return {Path(name).parts[0] for name in opened.getnames()} == {target}
    except (tarfile.TarError, EOFError):
        return False


def _architecture(needs_a_gpu: bool) -> str | None:
    """Return the GPU's architecture as CMake spells it. A build alone may name one instead."""
    import torch

    if torch.cuda.is_available():
        return "{}{}-real".format(*torch.cuda.get_device_capability())
    return None if needs_a_gpu else os.environ.get("CUDAARCHS")


def _build(folder: Path, architecture: str, deadline: float) -> list[Outcome]:
    """Put the modules in place. The archive keeps them under a hash of all that decides them."""
    digest = hashlib.sha256(f"{architecture} {_SUFFIX}".encode())
    for path in [ROOT / "CMakeLists.txt", ROOT / "setup.py", *sorted(ROOT.glob("csrc/**/*.*"))]:
        digest.update(f"{path.relative_to(ROOT)} ".encode() + path.read_bytes())
    kept = folder / "modules" / digest.hexdigest()[:16]
    names = [f"_cpu{_SUFFIX}", f"_cuda{_SUFFIX}"]
    if all((kept / name).exists() for name in names):
        for name in names:
            (MODULES / name).unlink(missing_ok=True)  # Another process may have it loaded.
            shutil.copy(kept / name, MODULES)
        (folder / "build.log").write_text(f"reused the modules for {architecture}\n")
        return [Outcome("build", PASSED, 0)]

    shutil.rmtree(kept.parent, ignore_errors=True)
    outcomes = list(stages.run({"build": BUILD}, folder, deadline, deadline - time.time()))
    if not outcomes or outcomes[0].result != PASSED:
        return outcomes
    if not (MODULES / names[1]).exists():
        return [outcomes[0]._replace(result="failed, as it found no nvcc")]
    kept.mkdir(parents=True)
    for name in names:
        shutil.copy(MODULES / name, kept)
    return outcomes


def _summary(
    target: str, names: list[str], outcomes: list[Outcome], folder: Path, archive: Path
) -> str:
    lines = []
    for name, result, seconds in outcomes:
        # Pytest's last line has its counts.
        printed = (folder / f"{name}.log").read_text(errors="replace").strip().splitlines()
        last = "".join(printed[-1:]).strip("= ")[:100]
        lines.append(f"{name}: {result}, in {seconds:.0f} s" + (f": {last}" if last else ""))
    results = {outcome.name: outcome.result for outcome in outcomes}
    if unfinished := [name for name in names if name not in results]:
        lines.append(f"not run: {' '.join(unfinished)}")
    lines.append(f"Each stage's log is in {archive}.")

    # A stage that ran out of time may hang again, so it goes behind those that have had no turn.
    late = [name for name, result in results.items() if result == OUT_OF_TIME]
    failed = [name for name, result in results.items() if result not in (PASSED, OUT_OF_TIME)]
    if left := unfinished + late + failed:
        again = " ".join(name for name in left if name != "build") or "build"
        command = f"make {target} STAGES={shlex.quote(again)} REUSE={shlex.quote(str(archive))}"
        lines.append(f"To go on, here or wherever you take that archive: {command}")
    return "".join(f"{line}\n" for line in lines)
