"""How `kvext generate` and `kvext chat` show a reply. The small model's tokens follow a script."""

import io
import itertools
import json
import re
import shutil
import sys
import time

import pytest

import kvext
from kvext.cli import progress
from kvext.cli.main import main
from kvext.runtime.runtime import Runtime
from kvext.search.job import Job
from tests import llama_cpp_source
from tests.checkpoints import EOS
from tests.server.serving import with_template

TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
CTRL_C = None
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"

# By family: what its template holds, its special tokens, and a reply that reasons "Hm", then "Yes".
FORMATS = {
    "plain tags": ("", (), "<think>\nHm\n</think>\n\nYes"),
    "special tags": ("[/THINK]", ("[THINK]", "[/THINK]"), "[THINK]Hm[/THINK]Yes"),
}
HARMONY = "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>"


def real_template(name):
    return (llama_cpp_source.root() / "models" / "templates" / f"{name}.jinja").read_text()


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command whose replies are that text and then `end`, and return what it printed."""
    advance = Job.advance

    def run(command, folder, *arguments, reply, end=EOS, typed="", status=0):
        script = itertools.cycle([*kvext.Tokenizer(folder).encode(reply).tolist(), end])

        def scripted(job, samples):
            token = next(script)
            if token is CTRL_C:
                raise KeyboardInterrupt
            return advance(job, [samples[0]._replace(token=token)])

        monkeypatch.setattr(Job, "advance", scripted)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "utf-8"))
        assert main([command, str(folder), "--device=cpu", *arguments]) == status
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


@pytest.mark.hub
def test_gpt_oss_gives_its_answer_alone_with_its_real_template(run, tmp_path):
    folder = with_template(real_template("openai-gpt-oss-120b"), HARMONY)
    reply = (
        "<|channel|>analysis<|message|>User greets.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Hello!"
    )
    assert run("generate", folder, "Hi", reply=reply) == ("Hello!\n", "User greets.\n")

    printed = run("chat", folder, reply=reply, typed=f"Hi\nAgain\n/save {tmp_path}/chat")
    assert printed == ("Hello!\n" * 2, "User greets.\n" * 2 + "(saved)\n")
    history = saved_text(folder, tmp_path / "chat").partition("Again")[0]
    assert history.endswith("userHiassistantfinalHello!user")

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    run("generate", folder, f"--input={source}", f"--output={target}", reply=reply)
    result = json.loads(target.read_text())
    assert (result["text"], result["reasoning_content"]) == ("Hello!", "User greets.")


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


def test_a_reply_that_a_limit_cuts_is_reported(run):
    folder = with_template(TURNS)
    cut = "kvext: the reply was cut short by --max-new-tokens 3\n"
    assert run("generate", folder, "a", "--max-new-tokens=3", reply="abcd") == ("abc\n", cut)
    assert run("chat", folder, "--max-new-tokens=3", reply="abcd", typed="a") == ("abc\n", cut)
    assert run("generate", folder, "a", "--max-new-tokens=5", reply="abcd").err == ""
    assert run("generate", folder, "a", "--max-new-tokens=3", "--stop=c", reply="abcd").err == ""
    printed = run("generate", folder, "a", "--raw", "--max-length=3", reply="abcd")
    assert printed.out == "ab\n"
    assert "cut short by --max-length, or the context, of 3" in printed.err


@pytest.mark.parametrize("limit", ["--max-new-tokens=4", "--max-length=13"])
def test_half_a_json_document_is_a_failure(limit, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"const": "abcdef"}')
    command = ["generate", str(with_template(TURNS)), "a", f"--json-schema={schema}", limit]
    assert main([*command, "--device=cpu"]) == 1
    printed = capsys.readouterr()
    assert printed.out == '"abc\n'
    assert f"cut short by {limit.partition('=')[0]}" in printed.err


@pytest.mark.parametrize("name", [None, pytest.param(NEMO, marks=pytest.mark.hub)])
@pytest.mark.parametrize(("n_turns", "reply"), [(12, "ok" * 20), (2, "ok" * 240)])
def test_a_slide_keeps_all_of_the_system_prompt(name, n_turns, reply, run, tmp_path):
    """The context slides between two replies, or within one. Nemo's template moves the prompt."""
    folder = with_template(real_template(name) if name else TURNS)
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    system = " ".join(f"{n:03}" for n in range(50))
    typed = "".join(f"turn {n}\n" for n in range(n_turns)) + f"/save {tmp_path}/chat"
    run("chat", folder, "--max-length=512", f"--system={system}", reply=reply, typed=typed)
    text = saved_text(folder, tmp_path / "chat")
    assert system in text
    assert len(text) < n_turns * len(reply) + len(system)


def test_a_system_prompt_that_a_slide_could_not_keep_is_refused_at_the_start(run):
    arguments = "chat", with_template(TURNS), "--system=" + "a" * 300
    printed = run(*arguments, "--max-length=512", reply="ok", typed="Hi", status=1)
    assert printed.out == ""
    assert "the system prompt has 315 tokens" in printed.err
    assert "--max-length of at least 631" in printed.err
    assert run(*arguments, "--max-length=631", reply="ok", typed="Hi") == ("ok\n", "")


def test_clear_forgets_the_history_but_not_the_system_prompt(run, tmp_path):
    folder = with_template(TURNS)
    typed = f"a\nb\n/clear\n/undo\nc\n/save {tmp_path}/chat"
    printed = run("chat", folder, "--system=S", reply="ok", typed=typed)
    assert printed.err == "(cleared)\nthere is nothing to undo\n(saved)\n"
    assert saved_text(folder, tmp_path / "chat") == "system:Suser:cok"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress_and_speed(is_terminal, run, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    run_step = Runtime._run

    def slowly(runtime, step, observer):
        time.sleep(0.1 * (len(step.tokens) > 1))
        return run_step(runtime, step, observer)

    monkeypatch.setattr(Runtime, "_run", slowly)
    monkeypatch.setattr(Runtime, "chunk_size", lambda runtime, asked: 100)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", screen)
    assert run("generate", with_template(TURNS), "a" * 600, "--raw", reply="ok").out == "ok\n"
    if is_terminal:
        assert re.search(r"Prompt: .* [1-5]00/600 ", screen.getvalue())
        assert re.search(r"\r\(2 tokens, [\d.]+ tokens/s\)\n$", screen.getvalue())
    else:
        assert screen.getvalue() == ""
