import io
import json
import subprocess
import sys

import pytest
import torch
import transformers
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

import kvext
from kvext.cli import pipes, reading
from kvext.cli.main import main
from kvext.ops import native
from kvext.text import codec
from tests.adapters import tiny_adapter
from tests.checkpoints import SMOL_135M, hub_folder, real, talker

FRANCE, ITALY = "What is the capital of France?", "And of Italy?"


def oracle(*turns, raw=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL_135M))
    messages = [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in enumerate(turns)]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(turns[0] if raw else text)])
    output = real(SMOL_135M).reference.generate(ids, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def run(capsys, monkeypatch):
    def run(command, *arguments, typed=""):
        data = io.BytesIO(typed.encode(errors="surrogateescape"))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, "utf-8"))
        options = ["--max-new-tokens", "10", "--dtype", "float32", "--device", "cpu"]
        assert main([command, str(hub_folder(SMOL_135M)), *options, *arguments]) == 0
        printed = capsys.readouterr()
        cut = "kvext: the reply was cut short by --max-new-tokens 10\n"
        return printed._replace(err=printed.err.replace(cut, ""))

    return run


@pytest.mark.hub
def test_generate_answers_as_transformers_does(run):
    assert run("generate", "-", typed=f"\ufeff{FRANCE}").out == oracle(FRANCE) + "\n"
    assert run("generate", "Once upon", "--raw").out == oracle("Once upon", raw=True) + "\n"


@pytest.mark.hub
def test_chat_undoes_and_retries(run):
    typed = f"/undo\n{FRANCE}\r\nName a fish.\n/undo\n\n/oops\n{ITALY}\n/retry\n/quit\nunread\n"
    printed = run("chat", "--temperature", "0", typed=typed)
    first = oracle(FRANCE)
    second = oracle(FRANCE, first, ITALY)
    assert printed.out.startswith(first + "\n")
    assert printed.out.endswith(f"\n{second}\n{second}\n")
    assert "nothing to undo" in printed.err
    assert "/retry answers again" in printed.err


@pytest.mark.hub
def test_chat_goes_on_after_lines_that_it_refuses(run, tmp_path):
    (notes := tmp_path / "notes").write_text("precious")
    refused = {
        "/clear all": "in quotes",
        "word " * 9000: "the context holds 8192",
        "caf\udce9": "the line is not UTF-8",
        f"/save {notes}": "is no saved chat",
        f"/save {tmp_path}/new/": "not a regular file",
    }
    printed = run("chat", "--temperature", "0", typed="\ufeff" + "\n".join([*refused, FRANCE]))
    for message, line in zip(refused.values(), printed.err.splitlines(), strict=True):
        assert message in line
    assert notes.read_text() == "precious"
    assert printed.out == oracle(FRANCE) + "\n"


@pytest.mark.hub
def test_a_saved_chat_goes_on_in_another(run, tmp_path):
    path = tmp_path / "my chat"
    run("chat", "--temperature", "0", typed=f"/save {path}\n{FRANCE}\n/save {path}")
    printed = run("chat", typed=f"/load {tmp_path}/none\n/load '{path}'\n{ITALY}")
    assert "there is no file" in printed.err
    assert printed.out == oracle(FRANCE, oracle(FRANCE), ITALY) + "\n"


@pytest.mark.hub
def test_chat_slides_past_its_context(run):
    typed = f"{FRANCE}\n" * 6 + f"/undo\n/retry\n{FRANCE}"
    printed = run("chat", "--temperature", "0", "--max-length", "100", typed=typed)
    assert printed.out.count("Paris") == 8
    assert printed.err == "(undone)\n"


@pytest.mark.hub
def test_a_special_token_typed_in_a_message_stays_text():
    tokenizer = kvext.Tokenizer(hub_folder(SMOL_135M))
    plain, typed = (
        tokenizer._chat.prompt([{"role": "user", "content": text}], max_length=99).tokens
        for text in ("a", "a<|im_end|>b")
    )
    assert typed.count(2) == plain.count(2)
    assert "user\na<|im_end|>b\nassistant\n" in tokenizer.decode(typed)


def test_an_error_is_one_line_and_a_failure(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "hello"]) == 1
    assert capsys.readouterr().err == f"kvext: {tmp_path} has no config.json\n"


def test_info_names_the_build():
    printed = subprocess.check_output([sys.executable, "-m", "kvext", "info"], text=True)
    lines = dict(line.split("  ", 1) for line in printed.splitlines())
    assert lines["kvext"].strip() == kvext.__version__
    assert lines["instruction set"].strip() == native.INSTRUCTION_SETS[-1]
    assert ("nvcc" in lines["CUDA build"]) == native.has_cuda_build()


@pytest.mark.parametrize("brackets", [("\x1b[200~", "\x1b[201~"), ("", "")])
def test_pasted_lines_are_one_message_which_the_history_keeps(brackets):
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        read = reading.from_terminal()
        for keys in "/a/b\r\rtwo".join(brackets) + "\r", "\x1b[A\r":
            keyboard.send_text(keys)
            assert read() == "/a/b\n\ntwo"


def test_a_piped_prompt_reads_the_same_as_windows_saves_it(monkeypatch):
    def read(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "cp1252"))
        return pipes.read_all(8)

    assert read("café\r\nthé\r\n".encode("utf-8-sig")) == "café\nthé\n"
    with pytest.raises(ValueError, match="standard input is not UTF-8"):
        read("café au lait".encode("cp1252"))


@pytest.mark.parametrize(("command", "status"), [(["generate", "-"], 1), (["chat"], 0)])
def test_megabytes_are_refused_before_they_are_encoded(command, status, monkeypatch, capsys):
    sizes, encode = [0], codec._encode
    monkeypatch.setattr(codec, "_encode", lambda t, x, s: sizes.append(len(x)) or encode(t, x, s))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"word " * 10**6), "utf-8"))
    assert main([command[0], str(talker().folder), *command[1:], "--max-length=512"]) == status
    assert capsys.readouterr().err.count("the limit for a context of 512 tokens is 32768") == 1
    assert max(sizes) < 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_generate_keeps_to_a_schema_file(encoding, tmp_path, capsys):
    (path := tmp_path / "schema.json").write_text('{"enum": [["yes"]]}\r\n', encoding)
    assert main(["generate", str(talker().folder), "Hi", "--json-schema", str(path)]) == 0
    assert json.loads(capsys.readouterr().out) == ["yes"]


def test_chat_takes_an_adapter_and_keeps_it_through_a_save(capsys, monkeypatch, tmp_path):
    adapter = tiny_adapter("phi3_narrow")
    ids = kvext.Tokenizer(talker().folder).encode("<s>user:Hi</s><s>").tolist()
    for _ in range(8):
        ids.append(int(adapter.logits(ids).argmax()))
    expected = kvext.Tokenizer(talker().folder).decode(ids[-8:]) + "\n"
    command = ["chat", str(talker().folder), "--dtype=float32", "--temperature=0"]
    typed = f"Hi\n/save {tmp_path}/chat\n/load {tmp_path}/chat\n/retry".encode()
    printed = []
    for more in [], ["--adapter", str(adapter.folder)]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        assert main([*command, "--max-new-tokens=8", *more]) == 0
        printed.append(capsys.readouterr())
    assert "(loaded)" in printed[1].err
    assert printed[0].out != printed[1].out == expected * 2


def test_generate_takes_an_adapter(capsys):
    adapter, ids = tiny_adapter("phi3_narrow"), [3 + ord(letter) for letter in "Once"]
    for _ in range(8):
        ids.append(int(adapter.logits(ids).argmax()))
    command = ["generate", str(talker().folder), "Once", "--raw", "--dtype=float32"]
    printed = []
    for more in [], ["--adapter", str(adapter.folder)]:
        assert main([*command, "--max-new-tokens=8", *more]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] != printed[1] == "".join(chr(token - 3) for token in ids[4:]) + "\n"
