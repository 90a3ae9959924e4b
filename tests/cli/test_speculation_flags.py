"""`--ngram-size` and `--draft-model` make drafts in each command, and change no text."""

import io
import json
import string
import sys

import pytest

from kvext.cli.main import main
from kvext.search.speculation import Speculator
from tests.checkpoints import talker, variant

# An n-gram of one token finds most tokens in this.
PROMPT = string.ascii_letters + string.digits + string.punctuation


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a front with those flags. Return its output, and how many tokens it drafted."""
    draft = Speculator.draft
    drafted = []

    def recorded(*arguments):
        tokens = draft(*arguments)
        drafted.extend(tokens)
        return tokens

    def run(front, *flags, typed=PROMPT):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text(json.dumps({"prompt": PROMPT}))
        target.write_text("")
        command, *own = {
            "chat": ["chat"],
            "generate": ["generate", PROMPT],
            "batch": ["generate", f"--input={source}", f"--output={target}", "--overwrite"],
        }[front]
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "utf-8"))
        drafted.clear()
        options = "--dtype=float32", "--max-new-tokens=8", "--temperature=0.5", "--seed=1"
        assert main([command, str(talker().folder), *own, *options, *flags]) == 0
        return capsys.readouterr().out + target.read_text(), len(drafted)

    monkeypatch.setattr(Speculator, "draft", recorded)
    return run


@pytest.mark.parametrize("front", ["chat", "generate", "batch"])
def test_each_flag_drafts_and_keeps_the_text(front, run, each_device):
    device = f"--device={each_device}"
    expected, n_drafted = run(front, device)
    assert expected.strip()
    assert n_drafted == 0
    for flag in "--ngram-size=1", f"--draft-model={talker().folder}":
        text, n_drafted = run(front, device, flag)
        assert text == expected
        assert n_drafted > 0


def test_a_loaded_chat_speculates_as_this_run_says(run, tmp_path):
    run("chat", "--device=cpu", "--ngram-size=1", typed=f"{PROMPT}\n/save {tmp_path}/chat")
    typed = f"/load {tmp_path}/chat\n/retry"
    expected, n_without = run("chat", "--device=cpu", typed=typed)
    text, n_with = run("chat", "--device=cpu", f"--draft-model={talker().folder}", typed=typed)
    assert text == expected != ""
    assert n_without == 0 < n_with


def test_bad_speculation_is_refused_by_name(tmp_path, capsys):
    command = ["generate", str(talker().folder), "a", "--device=cpu"]
    other_vocabulary = variant("llama", {"vocab_size": 140}).folder
    for flag, message in [
        ("--ngram-size=17", "--ngram-size is 17"),
        (f"--draft-model={tmp_path}", f"--draft-model: {tmp_path} has no config.json"),
        (f"--draft-model={other_vocabulary}", "a vocabulary of 140 ids"),
    ]:
        assert main([*command, flag]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command, "--ngram-size=1", "--draft-model=any"])
    assert "not allowed with argument --ngram-size" in capsys.readouterr().err
