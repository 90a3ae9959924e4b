"""One visit to a machine with a GPU, which may be bare and lent for only minutes.

It builds the native modules or reuses earlier ones, and runs stages until a deadline. It leaves an
archive of the logs and the modules, and a summary that says how to go on. It cannot import kvext,
which may not be built yet.
"""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from tests.gpu import stages
from tests.gpu.archive import Archive
from tests.gpu.stages import CUT_SHORT, PASSED, TOO_SLOW, Outcome

BUILD = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
DEADLINE_SECONDS = 570  # This fits a command of ten minutes.
_PACKING_SECONDS = 5
_NOT_RUN = "has not run"

# Given the folder that will be archived, it returns each stage's command, in their order.
Stages = Callable[[Path], Mapping[str, Sequence[str]]]


def main(target: str, stages_in: Stages, description: str | None) -> int:
    """Run the stages that the command line names, or else all. `target` is the Makefile's."""
    options = _options(target, list(stages_in(Path())), description)
    os.environ["CUDAARCHS"] = _architecture(target, only_builds=not options.stages)
    for each in signal.SIGTERM, signal.SIGHUP:  # These end a run as Ctrl-C does.
        signal.signal(each, signal.default_int_handler)
    path = options.out / f"{target}.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, target)).mkdir()
        archive = Archive(folder, os.environ["CUDAARCHS"])
        try:
            options.out.mkdir(parents=True, exist_ok=True)
            if options.reuse or path.exists():
                archive.take_over(options.reuse or path)
        except (OSError, ValueError) as error:
            sys.exit(f"{target}: {error}")

        def save() -> str:
            archive.save(path)
            summary = _summary(target, options, archive, path)
            (options.out / "summary.txt").write_text(summary)
            return summary

        for name in "build", *options.stages:
            archive.note(Outcome(name, _NOT_RUN, 0))
        n_passed = 0
        try:
            for outcome in _outcomes(archive, stages_in(folder), options):
                n_passed += outcome.result == PASSED
                archive.note(outcome)
                save()  # in case this process is killed outright
        except KeyboardInterrupt:
            stages.show(b"== interrupted\n")
        stages.show(f"== summary\n{save()}".encode())
    return 0 if n_passed == 1 + len(options.stages) else 1


def _options(target: str, names: list[str], description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=target, description=description)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(["build", *names]))
    parser.add_argument("--deadline", type=int, default=DEADLINE_SECONDS, metavar="SECONDS")
    parser.add_argument("--out", type=Path, default=Path("build", target), metavar="FOLDER")
    parser.add_argument("--reuse", type=Path, metavar="ARCHIVE", help="of an earlier run")
    options = parser.parse_args()
    for name in options.stages:
        if name not in ("build", *names):
            parser.error(f"there is no stage {name!r}: choose from build, {', '.join(names)}")
    if options.deadline < (least := 2 * _PACKING_SECONDS):
        parser.error(f"the deadline is {options.deadline} seconds, but must be at least {least}")
    # Every run starts with the build.
    options.stages = [name for name in dict.fromkeys(options.stages or names) if name != "build"]
    return options


def _architecture(target: str, only_builds: bool) -> str:
    """Return the GPU's architecture as CMake spells it. A build alone may name one instead."""
    import torch

    if torch.cuda.is_available():
        return "{}{}-real".format(*torch.cuda.get_device_capability())
    if not only_builds:
        sys.exit(f"{target}: there is no CUDA device")
    if not (named := os.environ.get("CUDAARCHS")):
        sys.exit(f"{target}: there is no CUDA device, so name one, as in CUDAARCHS=90-real")
    return named


def _outcomes(
    archive: Archive, commands: Mapping[str, Sequence[str]], options: argparse.Namespace
) -> Iterator[Outcome]:
    """Build, and if that succeeds, run the chosen stages."""
    deadline = psutil.Process().create_time() + options.deadline - _PACKING_SECONDS
    if archive.install_modules():
        (archive.folder / "build.log").write_text("reused the archive's modules\n")
        build = Outcome("build", PASSED, 0)
    else:
        built = stages.run({"build": BUILD}, archive.folder, deadline, options.deadline)
        build = next(built, Outcome("build", _NOT_RUN, 0))
        if build.result == PASSED and not archive.keep_modules():
            build = build._replace(result="failed, as it found no nvcc")
    yield build
    if build.result == PASSED:
        chosen = {name: commands[name] for name in options.stages}
        yield from stages.run(chosen, archive.folder, deadline, options.deadline / 2)


def _summary(target: str, options: argparse.Namespace, archive: Archive, path: Path) -> str:
    """Describe every stage that this run, or an earlier one of the archive, was asked for."""
    lines, left = [], []
    for (name, result, seconds), is_stale in archive.outcomes():
        line = f"{name}: {result}"
        if result != _NOT_RUN:
            line += f", in {seconds:.0f} s" + (", before the code changed" if is_stale else "")
            # Pytest's last line has its counts.
            printed = (archive.folder / f"{name}.log").read_text(errors="replace").strip()
            if last := printed.rpartition("\n")[2].strip("= ")[:100]:
                line += f": {last}"
        lines.append(line)
        if result != PASSED:
            # A stage that was too slow may hang again, so it follows those that have had no turn.
            turn = 0 if result in (_NOT_RUN, CUT_SHORT) else 1 if result == TOO_SLOW else 2
            left.append((turn, len(left), name))
    lines.append(f"Each stage's log is in {path}.")
    if left:
        variables = {
            "STAGES": " ".join(name for *_, name in sorted(left) if name != "build") or "build",
            "REUSE": path,
            "OUT": options.out,
            "DEADLINE": options.deadline,
            "PYTHON": sys.executable,
        }
        given = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
        lines.append(f"To go on, here or wherever you take that archive: make {target} {given}")
    return "".join(f"{line}\n" for line in lines)
