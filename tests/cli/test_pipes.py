"""What `kvext generate MODEL QUESTION` does with each kind of standard input."""

import contextlib
import os
import pty
import socket
import subprocess
import sys

import pytest

from kvext.cli import pipes, progress
from kvext.cli.main import main
from tests.checkpoints import talker
from tests.server.serving import ids


@pytest.fixture
def prompt_with(monkeypatch):
    """Ask "why?" with that descriptor as standard input, and return the ids that the model got."""
    monkeypatch.setattr(pipes, "_SECONDS_FOR_AN_IDLE_PIPE", 0.01)
    prefill = progress.prefill
    prompts = []

    def recorded(generator, tokens, images):
        prompts.append(tokens)
        prefill(generator, tokens, images)

    def prompt_with(descriptor):
        with open(descriptor, closefd=False) as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            options = "--raw", "--device=cpu", "--max-new-tokens=1"
            assert main(["generate", str(talker().folder), "why?", *options]) == 0
        return prompts.pop()

    monkeypatch.setattr(progress, "prefill", recorded)
    return prompt_with


@contextlib.contextmanager
def output_of(command):
    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE) as process:
        yield process.stdout.fileno()


@pytest.mark.parametrize(
    ("command", "prompt"),
    [
        ("echo fact", "fact\n\nwhy?"),
        (r"printf '\357\273\277 a\r\nb\r\n\r\n'", " a\nb\n\nwhy?"),
        ("echo a; sleep 0.2; echo b", "a\nb\n\nwhy?"),
        ("echo", "why?"),
        ("true", "why?"),
    ],
)
def test_piped_text_goes_before_the_question(command, prompt, prompt_with, monkeypatch):
    monkeypatch.setattr(pipes, "_SECONDS_FOR_AN_IDLE_PIPE", 60)
    with output_of(command) as descriptor:
        assert prompt_with(descriptor) == ids(prompt)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows who writes to a pipe")
def test_a_slow_command_of_a_pipeline_is_waited_for(prompt_with):
    talker()
    with output_of("sleep 1; echo fact") as descriptor:
        assert prompt_with(descriptor) == ids("fact\n\nwhy?")


def test_an_idle_pipe_or_socket_is_not_waited_for(prompt_with, capsys):
    for ours, theirs in os.pipe(), [end.detach() for end in socket.socketpair()]:
        assert prompt_with(ours) == ids("why?")
        assert "nothing has come on standard input" in capsys.readouterr().err
        os.close(ours)
        os.close(theirs)


def test_a_terminal_and_the_null_device_are_not_read(prompt_with, capsys):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"typed ahead\n")
    unreadable = os.open(os.devnull, os.O_WRONLY)  # as nohup leaves it
    assert prompt_with(terminal) == prompt_with(unreadable) == ids("why?")
    assert "standard input" not in capsys.readouterr().err
    for descriptor in keyboard, terminal, unreadable:
        os.close(descriptor)


def test_a_file_is_read_unless_a_loop_is_reading_it(prompt_with, tmp_path):
    (path := tmp_path / "lines").write_text("one\ntwo\n")
    with path.open("rb", buffering=0) as file:
        assert prompt_with(file.fileno()) == ids("one\ntwo\n\nwhy?")
        file.seek(len("one\n"))
        assert prompt_with(file.fileno()) == ids("why?")
        assert file.read() == b"two\n"
