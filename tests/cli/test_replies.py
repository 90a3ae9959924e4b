"""How `kvext generate` and `kvext chat` show a reply. The small model's tokens follow a script."""

import io
import sys

import numpy as np
import pytest

import kvext
from kvext.cli.main import main
from kvext.search.search import Search
from tests.checkpoints import EOS
from tests.server.serving import with_template

TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
CTRL_C = None

# By family: what its template holds, its special tokens, and a reply that reasons "Hm", then "Yes".
FORMATS = {
    "plain tags": ("", (), "<think>\nHm\n</think>\n\nYes"),
    "special tags": ("[/THINK]", ("[THINK]", "[/THINK]"), "[THINK]Hm[/THINK]Yes"),
    "gpt_oss": (
        "<|channel|>",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
    ),
}


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command whose replies are that text and then `end`, and return what it printed."""
    step = Search.step

    def run(command, folder, *arguments, reply, end=EOS, typed=""):
        script = [*kvext.Tokenizer(folder).encode(reply).tolist(), end] * 2

        def scripted(search):
            token = script.pop(0)
            if token is CTRL_C:
                raise KeyboardInterrupt
            logits = np.zeros_like(search.logits())
            logits[..., token] = 1000
            search.set_logits(logits)
            step(search)

        monkeypatch.setattr(Search, "step", scripted)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "utf-8"))
        assert main([command, str(folder), "--device=cpu", *arguments]) == 0
        return capsys.readouterr()

    return run


def saved_text(folder, path):
    generator = kvext.Generator.load(kvext.Model(folder, "cpu"), path)
    return kvext.Tokenizer(folder).decode(generator.get_sequence(0))


@pytest.mark.parametrize("family", FORMATS)
def test_reasoning_goes_to_stderr_and_stays_out_of_the_history(family, run, tmp_path):
    clue, special, reply = FORMATS[family]
    folder = with_template(f"{{# {clue} #}}{TURNS}", special)
    assert run("generate", folder, "a", reply=reply) == ("Yes\n", "Hm\n")
    printed = run("chat", folder, reply=reply, typed=f"a\nb\n/save {tmp_path}/chat")
    assert printed == ("Yes\nYes\n", "Hm\nHm\n(saved)\n")
    assert saved_text(folder, tmp_path / "chat").startswith("user:aassistant:Yesuser:b")


def test_a_stop_string_or_the_limit_ends_a_reply(run):
    folder = with_template(TURNS)
    assert run("generate", folder, "a", "--stop=cd", reply="abcde").out == "ab\n"
    assert run("generate", folder, "a", "--max-new-tokens=3", reply="<think>").out == "<th\n"


def test_a_schema_closes_the_reasoning_that_the_template_opens(tmp_path, capsys):
    schema = tmp_path / "schema.json"
    schema.write_text('{"const": 7}')
    folder = with_template(TURNS + "<think>")
    assert main(["generate", str(folder), "a", "--device=cpu", f"--json-schema={schema}"]) == 0
    assert capsys.readouterr() == ("7\n", "")


@pytest.mark.parametrize(
    ("reply", "out", "history"),
    [
        ("Ye", "Ye\nYe\n", "user:aassistant:Yeuser:b"),
        ("<think>H", "", "user:aassistant:user:b"),
        ("", "", "user:b"),
    ],
)
def test_ctrl_c_keeps_what_there_is_of_a_reply(reply, out, history, run, tmp_path):
    folder = with_template(TURNS)
    printed = run("chat", folder, reply=reply, end=CTRL_C, typed=f"a\nb\n/save {tmp_path}/chat")
    assert printed.out == out
    assert printed.err.splitlines().count("(interrupted)") == 2
    assert saved_text(folder, tmp_path / "chat") == history + reply
