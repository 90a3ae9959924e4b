import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from kvext.cli import batch_file
from kvext.cli.main import main
from tests.adapters import tiny_adapter
from tests.checkpoints import generate, new_folder, new_generator, talker, tiny
from tests.server.serving import ids, user, with_template

RECORDS = [
    {"id": 1, "prompt": "Once", "note": "naïve \u2028 \ud800"},
    {"messages": [{"role": "user", "content": "Hi"}], "text": "mine", "input_text": None},
    {"prompt": [5, 6], "error": "none of ours"},
]
CLEAN = "".join(json.dumps(record) + "\n" for record in RECORDS)
TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
CITY = {"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
SAMPLED = ["--temperature", "1", "--seed", "3", "--batch-size", "2"]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"


def command(files, *more, folder=None):
    options = ["--max-new-tokens", "8", "--dtype", "float32", "--device", "cpu", *more]
    paths = ["--input", str(files[0]), "--output", str(files[1])]
    return ["generate", str(folder or talker().folder), *paths, *options]


def results(files):
    """Return the output's lines, without the run's settings that one of them holds."""
    lines = [json.loads(line) for line in files[1].read_text().splitlines()]
    assert sum(bool(line.pop("kvext", None)) for line in lines) == 1
    return lines


def answers(files, lines, *flags, status=0, folder=None):
    files[0].write_text("\n".join(map(json.dumps, lines)))
    assert main(command(files, "--overwrite", *flags, folder=folder)) == status
    return results(files)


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


def cut_to_one_line(files):
    whole = files[1].read_bytes()
    files[1].write_bytes(whole[: whole.index(b"\n") + 9])
    return whole


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--temperature=0.5", "--temperature 1.0, where this run has 0.5"),
        ("--seed=4", "--seed 3, where this run has 4"),
        ("--max-new-tokens=9", "--max-new-tokens 8, where this run has 9"),
        ("--max-length=99", "this run has 99"),
        ("--top-k=7", "--top-k 50, where this run has 7"),
        ("--top-p=0.5", "--top-p 1.0, where this run has 0.5"),
        ("--stop=x", "--stop none, where this run has ['x']"),
        ("--system=Be brief.", "--system none, where this run has 'Be brief.'"),
        ("--raw", "--raw False"),
        ("--dtype=auto", "--dtype 'float32', where this run has 'auto'"),
        ("--quantize=int8", "--quantize none, where this run has 'int8'"),
        ("--cache-dtype=int8", "--cache-dtype 'auto'"),
        ("--json-schema={schema}", "--json-schema none"),
        ("--adapter={adapter}", "--adapter none"),
        ("--adapter=a={adapter}", "--adapter none, where this run has ['a="),
    ],
)
@pytest.mark.filterwarnings("ignore:.*int8 cannot hold")
def test_resume_refuses_other_options_by_name(files, flag, message, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text("{}")
    answers(files, RECORDS, *SAMPLED)
    cut_to_one_line(files)
    before = files[1].read_bytes()
    flag = flag.format(schema=schema, adapter=tiny_adapter("phi3_narrow").folder)
    assert main(command(files, "--resume", *SAMPLED, flag)) == 1
    assert message in capsys.readouterr().err
    assert files[1].read_bytes() == before


def test_resume_refuses_another_model(files, capsys):
    other_weights = talker().edited(new_folder()).folder
    shutil.copy(tiny("phi3_narrow", torch.float16).folder / "model.safetensors", other_weights)
    rope = json.loads((talker().folder / "config.json").read_text())["rope_parameters"]
    other_rope = talker().edited(new_folder(), rope_parameters=rope | {"rope_theta": 2e4}).folder
    answers(files, RECORDS)
    cut_to_one_line(files)
    for folder in other_weights, other_rope, with_template(TURNS + "assistant:"):
        assert main(command(files, "--resume", folder=folder)) == 1
        assert "was written with another model" in capsys.readouterr().err


def test_resume_takes_moved_files_and_options_that_change_no_result(files, tmp_path):
    answers(files, RECORDS, *SAMPLED)
    whole = cut_to_one_line(files)
    moved = files[0], files[1].rename(tmp_path / "moved.jsonl")
    threads = f"--threads={torch.get_num_threads()}"
    harmless = threads, "--batch-size=1", "--max-cache-bytes=1000000", "--top-k=50"
    folder = talker().edited(new_folder()).folder
    assert main(command(moved, "--resume", *SAMPLED, *harmless, folder=folder)) == 0
    assert moved[1].read_bytes() == whole


def test_an_output_without_settings_resumes_and_gains_them(files, capsys):
    first = {"messages": [user("Hi")], "tools": TOOLS, "tool_calls": 1, "reasoning_content": "a"}
    files[0].write_text(json.dumps(first) + "\n" + CLEAN)
    # This is how a release that kept no settings, and renamed neither field, wrote a result.
    written = first | {"tokens": [100], "text": "a", "stop_reason": "eos"}
    files[1].write_text(json.dumps(written) + '\n{"id": 1, "pro')
    assert main(command(files, "--resume")) == 0
    assert results(files)[0] == written
    assert len(results(files)) == 4
    assert main(command(files, "--resume", "--seed=1")) == 1
    assert "--seed none" in capsys.readouterr().err


def test_openais_names_for_the_limit_and_the_seed_are_applied(files):
    fields = [{"max_tokens": 2}, {"max_completion_tokens": 3, "max_tokens": 3}, {"seed": None}]
    fields += [{"seed": seed, "temperature": 1} for seed in (7, 7 - 2**53, 8)]
    found = [line["tokens"] for line in answers(files, [{"prompt": "a"} | f for f in fields])]
    assert list(map(len, found[:3])) == [2, 3, 8]
    generator = new_generator(talker().load(), ids("a"), do_sample=True, random_seed=7)
    generate(generator, 8)
    assert found[3] == found[4] == generator.get_sequence(0)[1:].tolist() != found[5]


def test_a_line_with_tools_gets_its_calls(files):
    line = {"messages": [user("Hi")], "tools": TOOLS, "tool_calls": "mine", "max_tokens": 99}
    named = {"type": "function", "function": {"name": "weather"}}
    choices = [line | {"tool_choice": choice} for choice in ("required", named, "none")]
    *forced, free = answers(files, choices)
    for result in forced:
        [call] = result["tool_calls"]
        assert call["function"] == {"name": "weather", "arguments": '{"city": "Rome"}'}
        assert (result["text"], result["input_tool_calls"]) == ("", "mine")
    assert "tool_calls" not in free
    assert main(command(files, "--resume")) == 0


def test_a_lines_chat_fields_reach_the_template(files):
    folder = with_template(TURNS + "{{ reasoning_effort }}{{ enable_thinking }}")
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    lines = [{"messages": [user("Hi")]} | fields, {"prompt": "<s>user:Hi</s><s>lowFalse"}]
    ours, expected, without = answers(files, [*lines, {"messages": [user("Hi")]}], folder=folder)
    assert ours["tokens"] == expected["tokens"] != without["tokens"]


def test_a_reply_that_is_cut_is_reported_and_under_a_schema_fails(files, tmp_path, capsys):
    answers(files, [{"prompt": "a"}, {"prompt": "a", "guidance": ["regex", "a"]}])
    assert "1 of 2 replies were cut short" in capsys.readouterr().err
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "abcdefghij"}}}
    line = {"messages": [user("Hi")], "response_format": form}
    assert answers(files, [line | {"max_tokens": 99}])[0]["text"].strip() == '"abcdefghij"'
    assert "cut short" not in capsys.readouterr().err

    (schema := tmp_path / "schema.json").write_text('{"const": "abcdefghij"}')
    for cut, flags in [
        (line, []),
        ({"prompt": "a", "guidance": ["json_schema", CITY]}, []),
        ({"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 1}, []),
        ({"messages": [user("Hi")], "tools": TOOLS, "tool_choice": "required"}, []),
        ({"prompt": "a"}, [f"--json-schema={schema}"]),
    ]:
        answers(files, [cut], *flags, status=1)
        assert main(command(files, "--resume", *flags)) == 1
        assert capsys.readouterr().err.count("1 of them under a schema") == 2


def test_an_openai_field_that_cannot_be_applied_is_refused_by_name(files):
    bad = [
        ({"n": 2}, "n is 2"),
        ({"logprobs": True}, "logprobs is True"),
        ({"suffix": "end"}, "suffix is 'end'"),
        ({"functions": [{"name": "f"}]}, "functions is"),
        ({"max_tokens": "5"}, "max_tokens must be an integer"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens is 3, but max_tokens is 2"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens is 2, but max_completion"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"response_format": "json"}, "response_format is 'json'"),
        ({"response_format": {"type": "yaml"}}, "response_format.type is 'yaml'"),
        ({"response_format": {"type": "json_schema"}}, "must have a json_schema"),
        ({"tools": "weather"}, "tools is 'weather'"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
        ({"reasoning_effort": "low"}, "the chat template cannot set that"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs must be"),
    ]
    neutral = {"n": 1, "logprobs": False, "tools": [], "model": "any", "stream": True}
    chat = {"messages": [user("Hi")]}
    lines = [*(chat | fields for fields, _ in bad), chat | neutral]
    *errors, fine = answers(files, lines, status=1)
    for (_, message), error in zip(bad, errors, strict=True):
        assert message in error["error"]
    assert len(fine["tokens"]) == 8


def test_a_role_that_the_template_does_not_know_is_refused_by_name(files):
    lines = [{"messages": [{"role": role, "content": "Hi"}]} for role in ("human", "user")]
    refused, answered = answers(files, lines, status=1)
    assert "messages.0.role is 'human'" in refused["error"]
    assert refused["line"] == 1
    assert len(answered["tokens"]) == 8


def test_a_stop_string_inside_a_json_document_is_a_cut(files, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"const": "abcd"}')
    flags = [f"--json-schema={schema}", "--stop=c"]
    assert main(["generate", str(talker().folder), "Hi", "--device=cpu", *flags]) == 1
    assert "cut short by --stop" in capsys.readouterr().err

    number = {"prompt": "a", "guidance": ["json_schema", {"const": 1234}], "stop": "3"}
    for line, more in ({"prompt": "a"}, flags), (number, []):
        answers(files, [line], *more, status=1)
        assert main(command(files, "--resume", *more)) == 1
        assert capsys.readouterr().err.count("cut short by a stop string") == 2
    answers(files, [{"prompt": "a", "guidance": ["regex", "abcd"]}], "--stop=c")
    assert "cut short" not in capsys.readouterr().err


def test_a_schema_follows_the_servers_rules_unless_it_is_guidance(files, tmp_path):
    schema = CITY | {"properties": {"city": {"const": "Rome"}, "a": {"uniqueItems": True}}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))

    def asking(schema, **more):
        form = {"type": "json_schema", "json_schema": {"schema": schema, **more}}
        return {"prompt": "a", "response_format": form}

    lines = [asking(schema, strict=True), {"prompt": "a", "guidance": ["json_schema", schema]}]
    lines += [asking(schema), {"prompt": "a"}, {"prompt": "a", "response_format": "json"}]
    strict, exact, lenient, flagged, bad = answers(files, lines, f"--json-schema={path}", status=1)
    assert "uniqueItems" in strict["error"]
    assert "uniqueItems" in exact["error"]
    assert lenient["tokens"] == flagged["tokens"]
    assert bad["error"] == "response_format is 'json', but must be an object"

    # The bias makes the model start another key wherever the grammar lets it.
    eager = {"logit_bias": {ids(",")[0]: 100, ids("}")[0]: 50, ids('"')[0]: 40}, "max_tokens": 30}
    lines = [asking(CITY), {"prompt": "a", "guidance": ["json_schema", CITY]}]
    closed, free = answers(files, [line | eager for line in lines], status=1)
    assert json.loads(closed["text"]) == {"city": "Rome"}
    assert '"Rome",' in free["text"]


def test_a_missing_adapter_is_called_an_adapter(files, tmp_path, capsys):
    files[0].write_text('{"prompt": "a"}')
    assert main(command(files, f"--adapter={tmp_path / 'absent'}"))
    assert "there is no adapter folder at" in capsys.readouterr().err
