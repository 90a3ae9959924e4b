"""`make gpu-check` and `make bench-cuda`, rehearsed without a GPU."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from tests.extras import MAY_BE_MISSING
from tests.gpu import check, stages, timings
from tests.sanitizers import ROOT

pytestmark = pytest.mark.slow

# It starts a process that leaves its session and its parent, and prints that one's id. Then it
# ignores Ctrl-C, and hangs.
HANG = """
import signal, subprocess, time
subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
signal.signal(signal.SIGINT, signal.SIG_IGN)
time.sleep(600)
"""
# This is the real driver, with a stand-in for the GPU and for the compiler.
DRIVER = """
import os, sys
from pathlib import Path
from tests.gpu import archive, driver

root = archive.ROOT = archive.MODULES = Path({root!r})
driver._architecture = lambda target, only_builds: "90-real"
suffix = archive._SUFFIX
build = f"cd {{root}}; echo $CUDAARCHS | tee -a builds _cpu{{suffix}} _cuda{{suffix}}"
driver.BUILD = ["sh", "-c", build]
commands = {{
    "fine": ["echo", "== 3 passed =="],
    "wrong": ["false"],
    "hang": [sys.executable, "-c", {hang!r}],
    "last": ["true"],
}}
sys.exit(driver.main(os.environ.get("TARGET", "gpu-check"), lambda folder: commands, None))
"""


def python(code):
    return [sys.executable, "-c", code]


def assert_is_gone(pid):
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def archived(out, name):
    with tarfile.open(out / "gpu-check.tar.gz") as archive:
        return archive.extractfile(f"gpu-check/{name}").read().decode()


@pytest.fixture
def driver(tmp_path):
    (tmp_path / "csrc").mkdir()
    for name in "CMakeLists.txt", "setup.py", "csrc/kernel.cu":
        (tmp_path / name).touch()
    return python(DRIVER.format(root=str(tmp_path), hang=HANG))


def run(driver, *arguments):
    return subprocess.run([*driver, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_a_stage_that_fails_hangs_or_cannot_start_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 1)
    commands = {
        "crash": python("import os; print('so far'); os.abort()"),
        "hang": python(HANG),
        "absent": [str(tmp_path / "absent")],
        "fine": python("pass"),
    }
    results = [each.result for each in stages.run(commands, tmp_path, time.time() + 600, 3)]
    assert [result.split()[0] for result in results] == ["failed", "ran", "could", "passed"]
    assert (tmp_path / "crash.log").read_text() == "so far\n"
    assert_is_gone(int((tmp_path / "hang.log").read_text()))


def test_a_run_stops_at_its_deadline_and_says_how_to_go_on(driver, tmp_path):
    out = tmp_path / "an out"
    assert run(driver, "--deadline", 14, "--out", out).returncode == 1
    assert sorted(path.name for path in out.iterdir()) == ["gpu-check.tar.gz", "summary.txt"]
    assert_is_gone(int(archived(out, "hang.log")))
    summary = (out / "summary.txt").read_text()
    assert re.search(r"fine: passed, in \d+ s: 3 passed\nwrong: failed.*\nhang: was stop", summary)
    assert shlex.split(summary.rpartition(": make ")[2]) == [
        "gpu-check",
        "STAGES=hang last wrong",
        f"REUSE={out / 'gpu-check.tar.gz'}",
        f"OUT={out}",
        "DEADLINE=14",
        f"PYTHON={sys.executable}",
    ]

    # A later run's summary still has what the earlier one left to do.
    (tmp_path / "csrc" / "kernel.cu").write_text("changed")
    assert run(driver, "last", "--out", out).returncode == 0
    summary = (out / "summary.txt").read_text()
    assert re.search(
        r"fine: passed, in \d+ s, before the code changed.*last: passed", summary, re.S
    )
    assert "STAGES='hang wrong'" in summary


def test_modules_are_reused_until_their_source_changes(driver, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run(driver, "fine", "--out", first).returncode == 0
    for module in tmp_path.glob("_c*"):
        module.unlink()
    again = "last", "--out", second, "--reuse", first / "gpu-check.tar.gz"
    assert run(driver, *again).returncode == 0
    assert [module.read_text() for module in tmp_path.glob("_c*")] == ["90-real\n"] * 2
    assert (tmp_path / "builds").read_text() == "90-real\n"
    assert "3 passed" in archived(second, "fine.log")
    assert "To go on" not in (second / "summary.txt").read_text()
    monkeypatch.setenv("TARGET", "bench-cuda")
    assert run(driver, *again).returncode == 0
    assert "fine" not in (second / "summary.txt").read_text()
    (tmp_path / "csrc" / "kernel.cu").write_text("changed")
    run(driver, *again)
    assert (tmp_path / "builds").read_text() == "90-real\n" * 2


def test_a_run_that_is_terminated_still_leaves_its_archive_and_no_process(driver, tmp_path):
    command = [*driver, "hang", "last", "--out", tmp_path / "out"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        pid = next(int(line) for line in process.stdout if line.strip().isdigit())
        process.send_signal(signal.SIGTERM)
        assert "STAGES='hang last'" in process.stdout.read()
    assert int(archived(tmp_path / "out", "hang.log")) == pid
    assert_is_gone(pid)


def test_a_run_that_is_killed_outright_leaves_what_it_had_finished(driver, tmp_path):
    command = [*driver, "fine", "hang", "--out", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
        os.kill(
            next(int(line) for line in process.stdout if line.strip().isdigit()), signal.SIGKILL
        )
        os.killpg(process.pid, signal.SIGKILL)
    assert "3 passed" in archived(tmp_path / "out", "fine.log")
    assert "STAGES=hang " in (tmp_path / "out" / "summary.txt").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["other"], "no stage 'other': choose from build, fine, wrong"),
        (["--deadline", "3"], "the deadline is 3 seconds, but must be at least 10"),
        (["--reuse", "README.md"], "README.md is not the whole archive of an earlier run"),
        (["--out", "README.md"], "File exists: 'README.md'"),
    ],
)
def test_a_bad_argument_is_named(driver, tmp_path, arguments, message):
    done = run(driver, "--out", tmp_path, *arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Run a command as a machine would that lacks those packages."""
    folder = tmp_path_factory.mktemp("bare")
    hide = f"import sys\nsys.modules.update(dict.fromkeys({MAY_BE_MISSING}))"
    (folder / "sitecustomize.py").write_text(hide)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | check.ENVIRONMENT | {"PYTHONPATH": path}

    def run_bare(command):
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_bare


COMMANDS = check.stages(Path("unused")) | timings.stages(Path("unused"))
# The three sanitizers run the same tests.
OF_TESTS = [
    name
    for name, command in COMMANDS.items()
    if "pytest" in command and name not in ("racecheck", "synccheck")
]


@pytest.mark.parametrize("stage", OF_TESTS)
def test_each_stage_collects_its_tests_on_a_bare_machine(bare, stage):
    command = COMMANDS[stage]
    printed = bare([*command[command.index(sys.executable) :], "--collect-only"])
    assert re.search(r"[1-9]\d*(/\d+)? tests collected", printed)
    if stage == "rest":
        for package in "gguf", "openai", "PIL", "prompt_toolkit":
            assert f"needs {package}, which is not installed" in printed


def test_the_other_stages_start_on_a_bare_machine(bare, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import runpy, kvext.cli.main\n"
        "runpy.run_module('benchmarks.micro'), runpy.run_module('benchmarks.threads')\n"
        "kvext.cli.main.main(['info'])\n" + COMMANDS["self-check"][-1]
    )
    assert bare([sys.executable, "-m", "tests.pretend", script]).endswith("cuda:0\n")


def test_a_test_that_needs_a_missing_extra_skips_by_name(bare):
    command = [word for word in check.PYTEST if word != "--require-gpu"]
    printed = bare([*command, "tests/test_cuda_step.py", "-k", "grammars_mask"])
    assert "needs llguidance, which is not installed" in printed
