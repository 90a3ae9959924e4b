import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from kvext.cli import batch_file
from kvext.cli.main import main
from tests.adapters import tiny_adapter
from tests.checkpoints import talker

RECORDS = [
    {"id": 1, "prompt": "Once", "note": "naïve \u2028 \ud800"},
    {"messages": [{"role": "user", "content": "Hi"}], "text": "mine", "input_text": None},
    {"prompt": [5, 6], "error": "none of ours"},
]
CLEAN = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAMPLED = ["--temperature", "1", "--seed", "3", "--batch-size", "2"]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"


def command(files, *more):
    options = ["--max-new-tokens", "8", "--dtype", "float32", "--device", "cpu", *more]
    paths = ["--input", str(files[0]), "--output", str(files[1])]
    return ["generate", str(talker().folder), *paths, *options]


def results(files):
    return [json.loads(line) for line in files[1].read_text().splitlines()]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
        "\n" + CLEAN.replace("\n", "\n \n"),
    ],
    ids=["clean", "windows", "cr", "joined_files", "blank_lines"],
)
def test_each_line_comes_back_with_its_result(files, text, capsys):
    files[0].write_bytes(text.encode())
    assert main(command(files, *SAMPLED)) == 0
    assert "tokens/s" in capsys.readouterr().err
    prompts = ["Once", "<s>user:Hi</s><s>", [5, 6]]
    expected = talker().load().generate_many(prompts, 8, do_sample=True, random_seed=3)
    kept = [
        RECORDS[0],
        {"messages": RECORDS[1]["messages"], "input_input_text": "mine", "input_text": None},
        {"prompt": [5, 6], "input_error": "none of ours"},
    ]
    added = [{"tokens": r.tokens, "text": r.text, "stop_reason": r.stop_reason} for r in expected]
    assert results(files) == [own | new for own, new in zip(kept, added, strict=True)]


def test_bad_lines_give_errors_and_the_run_goes_on(files):
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b'"prompt"': "must hold a JSON object",
        b'{"id": 7}': 'either "prompt" or "messages"',
        b'{"prompt": 5}': "text or ids, not int",
        b'{"messages": ["Hi"]}': "a role and a content",
        b'{"prompt": "caf\xe9"}': f"line 7 of {files[0]} is not UTF-8",
        b'{"prompt": "%s"}' % (b"a" * 9000): "has 9000 tokens",
        b"[" * 10**5: "not valid JSON",
    }
    files[0].write_bytes(b"\n".join([b"", *bad, b'{"prompt": "fine"}']))
    for more in [], ["--resume"]:
        assert main(command(files, *more)) == 1
        *errors, last = results(files)
        assert [error["line"] for error in errors] == list(range(2, 10))
        assert all(text in e["error"] for text, e in zip(bad.values(), errors, strict=True))
        assert (errors[2]["id"], last["prompt"], len(last["tokens"])) == (7, "fine", 8)


def test_a_run_resumes_from_any_byte(files):
    files[0].write_text(CLEAN)
    assert main(command(files, "--resume", *SAMPLED)) == 0
    whole = files[1].read_bytes()
    first = whole.index(b"\n")
    for length in [*range(0, len(whole), 37), first, first + 1, len(whole)]:
        files[1].write_bytes(whole[:length])
        assert main(command(files, "--resume", *SAMPLED)) == 0
        assert files[1].read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_process_is_finished_with_no_line_lost_or_repeated(files, how, status, capsys):
    files[0].write_text("".join(f'{{"id": {n}, "prompt": "{n}"}}\n' for n in range(600)))
    arguments = [sys.executable, "-m", "kvext", *command(files, "--batch-size", "1")]
    with subprocess.Popen(arguments) as process:
        while not (files[1].exists() and files[1].stat().st_size):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        refused = main(command(files, "--resume"))
        process.send_signal(how)
        process.send_signal(signal.SIGCONT)
    assert (refused, process.returncode) == (1, status)
    assert "another run is writing" in capsys.readouterr().err
    assert main(command(files, "--resume")) == 0
    assert [result["id"] for result in results(files)] == list(range(600))
    assert set(files[1].parent.iterdir()) == set(files)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_another_path_to_an_output_in_use_is_refused(files, link, tmp_path, capsys):
    files[0].write_text(CLEAN)
    files[1].write_text("in progress")
    other_files = files[0], tmp_path / "link.jsonl"
    link(files[1], other_files[1])
    with files[1].open("a+b") as output:
        batch_file.lock(output)
        assert main(command(other_files, "--overwrite")) == 1
    assert "another run is writing" in capsys.readouterr().err
    assert files[1].read_text() == "in progress"
    assert main(command(other_files, "--overwrite")) == 0


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("precious", [], "exists: pass --resume"),
        ("precious", ["--resume"], "cannot resume: line 1"),
        ('{"prompt": "Other", "stop_reason": "eos"}\n', ["--resume"], "is no result for"),
        ('{"precious": true}', ["--resume"], "is no result for"),
        (json.dumps(RECORDS[0]), ["--resume"], "is no result for"),
        ('{"error": "of another program"}\n', ["--resume"], "is no result for"),
        ('{"id": 2, "prompt": "Once", "stop_reason": "eos"}\n', ["--resume"], "is no result for"),
        ("precious", ["--overwrite", "--top-p", "2"], "top_p is 2"),
        ("precious", ["--overwrite", "a prompt"], "either a prompt, or --input"),
    ],
)
def test_an_existing_output_is_left_alone(files, content, flags, message, capsys):
    files[0].write_text(CLEAN)
    files[1].write_text(content)
    assert main(command(files, *flags)) == 1
    assert message in capsys.readouterr().err
    assert files[1].read_text() == content
    assert main(command(files, "--overwrite")) == 0
    assert len(results(files)) == 3


def test_the_input_is_never_the_output(files):
    files[0].write_text(CLEAN)
    files[1].symlink_to(files[0])
    assert main(command(files, "--overwrite")) == 1
    assert files[0].read_text() == CLEAN


def test_a_run_resumes_after_a_failed_line_was_mended(files):
    files[0].write_text('{"prompt": "cut\n')
    assert main(command(files)) == 1
    files[0].write_text(CLEAN)
    assert main(command(files, "--resume")) == 1
    assert ["error" in result for result in results(files)] == [True, False, False]


def test_raw_is_not_silently_dropped_for_messages(files):
    files[0].write_text(CLEAN)
    assert main(command(files, "--raw")) == 1
    assert ["--raw" in result.get("error", "") for result in results(files)] == [False, True, False]


def test_a_lines_own_options_are_applied_and_its_other_fields_pass_through(files):
    lines = [
        {"prompt": "a", "max_new_tokens": 2, "stop": None, "mine": 1},
        {"prompt": "a", "guidance": ["regex", "wxyz"], "stop": "y"},
        {"prompt": "a", "temperature": -1},
    ]
    files[0].write_text("\n".join(map(json.dumps, lines)))
    assert main(command(files)) == 1
    short, guided, bad = results(files)
    assert (len(short["tokens"]), short["mine"]) == (2, 1)
    assert (guided["text"], guided["stop_reason"]) == ("wx", "stop")
    assert "temperature is -1" in bad["error"]


def test_an_adapter_or_a_schema_without_a_name_is_for_every_line(files, tmp_path):
    folder, found = tiny_adapter("phi3_narrow").folder, []
    (schema := tmp_path / "schema.json").write_text('{"const": 7}')
    for line, flag in [
        ({}, "--raw"),
        ({}, f"--adapter={folder}"),
        ({"adapter": "a"}, f"--adapter=a={folder}"),
        ({}, f"--json-schema={schema}"),
    ]:
        files[0].write_text(json.dumps({"prompt": "Once"} | line))
        assert main(command(files, "--overwrite", flag)) == 0
        found.append(results(files)[0]["text"])
    assert found[0] != found[1] == found[2]
    assert found[3].strip() == "7"


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
        b'[\n{"prompt": "a"},\n{"prompt": "b"}\n]',
        json.dumps(RECORDS[0], indent=2).encode(),
        b"id,prompt\r\n1,Once\r\n",
        b"Once upon a time\n\nTwice\n",
        CLEAN.encode("utf-16"),
    ],
)
def test_a_file_of_another_kind_gets_one_message(files, content, capsys):
    files[0].write_bytes(content)
    assert main(command(files)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "must be JSON Lines in UTF-8" in line
    assert f"line 1 of {files[0]}" in line
    assert not files[1].exists()


def test_values_come_back_as_they_were_written(files):
    fields = '"v": 1.10, "deep": {"x":[1E5, -0, 1e400]}, "prompt": "a\\u0041"'
    files[0].write_text(f"{{ {fields} }}")
    assert main(command(files)) == 0
    whole = files[1].read_text()
    assert whole.startswith(f'{{{fields}, "tokens": ')
    for cut in whole, whole[:9]:
        files[1].write_text(cut)
        assert main(command(files, "--resume")) == 0
        assert files[1].read_text() == whole


def test_a_role_counts_however_it_is_capitalised(files):
    lines = [{"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "User", "USER ")]
    files[0].write_text("\n".join(map(json.dumps, lines)))
    assert main(command(files)) == 0
    first, *others = (result["tokens"] for result in results(files))
    assert others == [first, first]


def test_a_batch_writes_its_file_with_every_stream_closed(files):
    files[0].write_text(CLEAN)
    line = shlex.join([sys.executable, "-m", "kvext", *command(files)])
    assert subprocess.run(f"{line} <&- >&- 2>&-", shell=True).returncode == 0
    assert len(results(files)) == 3
