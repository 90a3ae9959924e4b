import sys

import psutil
import pytest

from benchmarks import stages


def python(code):
    return [sys.executable, "-c", code]


def test_a_stage_that_fails_hangs_or_cannot_start_stops_no_other(tmp_path, capfd):
    child = "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid); p.wait()"
    commands = {
        "crash": python("import os; print('so far'); os.abort()"),
        "hang": python(child),
        "absent": [str(tmp_path / "absent")],
        "fine": python(f"print(open({str(tmp_path / 'summary.txt')!r}).read())"),
    }
    assert not stages.run(commands, tmp_path, limit=3)
    assert (tmp_path / "crash.log").read_text() == "so far\n"
    pid = int((tmp_path / "hang.log").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    seen_by_the_last = (tmp_path / "fine.log").read_text()
    for line in ("crash: failed", "hang: ran out of time", "absent: could not start"):
        assert line in seen_by_the_last
    assert "fine: passed" in capfd.readouterr().out
    assert stages.run({"fine": commands["fine"]}, tmp_path)


def test_stages_are_named_on_the_command_line(monkeypatch, capsys):
    def chosen(*names):
        monkeypatch.setattr(sys, "argv", ["check", *names])
        return stages.chosen(dict.fromkeys("abc"), None)

    assert (chosen(), chosen("c", "a")) == (["a", "b", "c"], ["c", "a"])
    with pytest.raises(SystemExit):
        chosen("d")
    assert "no stage 'd': choose from a, b, c" in capsys.readouterr().err
