"""Bad input, load, clients that go away, and stopping."""

import json
import re
import signal
import subprocess
import sys
import threading

import httpx
import openai
import pytest

from kvext.cli.main import main
from kvext.scheduling.scheduler import Scheduler
from kvext.server.fields import MOST_BODY_BYTES
from tests.checkpoints import PAGE_BYTES, talker
from tests.server.serving import raw_request, refusal, sending, served, user

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 8000, "logit_bias": {"2": -100}}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "a"}}


def tool(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


@pytest.fixture(scope="module")
def server():
    with served(talker().folder, "--max-queue=4", "--batch-size=2") as own:
        yield own


def unread(port, body):
    return sending(port, raw_request(body))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages is []"),
        ({"messages": None}, "messages is missing"),
        ({"messages": [{"role": "User", "content": "a"}]}, "messages.0.role is 'User'"),
        ({"messages": [{"role": "user"}]}, "messages.0.content is missing"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}])]}, "image_url"),
        ({"messages": [user("a" * 9000)]}, "has 9008 tokens"),
        ({"messages": [user("a" * 10**6)]}, "the limit for a context of 8192"),
        ({"messages": [user("\ud800")]}, "surrogate"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "not valid JSON"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": "1"}, "top_p is '1'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_tokens": True}, "max_tokens is True"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "but max_completion_tokens is 3"),
        ({"n": 5}, "--max-queue is 4"),
        ({"stop": ""}, "empty string"),
        ({"logit_bias": {"131": 1}}, "the id 131"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"audio": {}}, "does not support audio"),
        ({"\ud800": 1}, ""),
        ({"verbosity": "low"}, "verbosity is 'low'"),
        ({"messages": [user("a") | {"prefix": True}]}, "does not support messages.0.prefix"),
        ({"continue_final_message": True}, "must be the assistant's"),
        ({"add_generation_prompt": False}, "needs continue_final_message"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos is true"),
        ({"reasoning_effort": "most"}, "reasoning_effort is 'most'"),
        ({"chat_template_kwargs": {"role": []}}, "chat_template_kwargs.role is []"),
        ({"reasoning_effort": "high"}, "cannot set that"),
        ({"response_format": {"type": "json_schema"}}, "must have a json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}},
            "json_schema is not valid",
        ),
        ({"tools": "now"}, "tools is 'now'"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools.0.type is missing"),
        ({"tools": tool(name='a"b')}, "should match pattern"),
        ({"tools": tool(name="a\n")}, "should match pattern"),
        ({"tools": [TOOL], "tool_choice": "now"}, "tool_choice is 'now'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name is"),
        ({"chat_template_kwargs": {"nonsense": True}}, "holds 'nonsense'"),
        ({"tools": tool(parameters={"pattern": "a{99999999999999999999}"}, strict=True)}, "valid"),
        ({"tools": tool(parameters={"patternProperties": {}}, strict=True)}, "patternProperties"),
        ({"tool_choice": TOOL}, "not in tools"),
        ({"tools": [TOOL, TOOL]}, "two functions"),
        ({"tools": tool(parameters={"type": "array"})}, "must be an object"),
        ({"tools": tool(parameters={"required": 1}, strict=True)}, "not valid"),
        ({"tools": tool(parameters={"$ref": "a.json"}), "tool_choice": "required"}, "not valid"),
    ],
)
def test_a_bad_chat_is_refused_by_name(server, fields, message):
    body = json.dumps({"messages": [user("a")]} | fields)
    assert message in refusal(server.http.post(CHAT, content=body), 400)


def test_a_body_that_parses_but_is_too_deep_to_walk_is_refused(server):
    # torch.compile raises the recursion limit for the rest of the process.
    depth = sys.getrecursionlimit() * 3 // 5
    tools = tool(parameters={"a": json.loads("[" * depth + "]" * depth)})
    body = json.dumps({"messages": [user("a")], "tools": tools})
    assert "nested" in refusal(server.http.post(CHAT, content=body), 400)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"prompt": ""}', "empty"),
        ('{"prompt": []}', "empty"),
        ('{"prompt": ["a", 1]}', "text, ids, or a list"),
        ('{"prompt": [131]}', "the id 131"),
        ('{"prompt": "a", "suffix": "b"}', "does not support suffix"),
        ('{"prompt": "a", "best_of": 2}', "best_of is 2"),
        ("[]", "a JSON object"),
        (b"\xff{", "not UTF-8"),
        pytest.param("[" * 10**5, "not valid JSON", id="deep"),
    ],
)
def test_a_bad_completion_is_refused_by_name(server, body, message):
    assert message in refusal(server.http.post(COMPLETE, content=body), 400)


def test_other_errors_have_the_same_shape(server):
    with pytest.raises(openai.NotFoundError, match="model is 'other'"):
        server.chat(model="other")
    refusal(server.http.get("/v1/models/other"), 404)
    refusal(server.http.post("/v1/embeddings"), 404)
    refusal(server.http.get(CHAT), 405)
    for body in b" " * (MOST_BODY_BYTES + 1), iter([b" " * MOST_BODY_BYTES, b" "]):
        assert str(MOST_BODY_BYTES) in refusal(server.http.post(CHAT, content=body), 413)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(server, stream):
    n_generated = server.metric("generated_tokens_total")
    with unread(server.port, LONG | {"n": 3, "stream": stream}):
        server.wait_for("replies_waiting", 1)
        with unread(server.port, LONG | {"stream": stream}):
            server.wait_for("replies_waiting", 2)
            assert server.metric("cache_used_bytes") > 0
            with pytest.raises(openai.RateLimitError, match="--max-queue is 4"):
                server.chat()
        server.wait_for("replies_waiting", 1)
    server.wait_for("replies_running", 0)
    assert server.metric("cache_used_bytes") == 0
    assert server.metric("generated_tokens_total") == n_generated  # none ran to its end
    assert len(server.chat(n=4).choices) == 4


def test_a_failed_step_is_an_error_and_the_server_goes_on(server, monkeypatch):
    expected = server.chat().choices
    with monkeypatch.context() as patch:
        stream = server.chat(stream=True, max_tokens=8000, logit_bias={"2": -100})
        patch.setattr(Scheduler, "step", lambda self: 1 / 0)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(stream)
        with pytest.raises(openai.InternalServerError):
            server.chat()
    assert server.chat().choices == expected
    assert server.metric("cache_used_bytes") == 0


def test_replies_and_scores_take_turns_in_a_small_pool():
    with served(talker().folder, f"--max-cache-bytes={12 * PAGE_BYTES}") as server:
        prompts, fields = ["a" * 150, "b" * 150], {"echo": True, "logprobs": 0, **LONG}
        together = server.complete(**fields | {"prompt": prompts}).choices
        for prompt, choice in zip(prompts, together, strict=True):
            [alone] = server.complete(**fields | {"prompt": prompt}).choices
            assert (choice.text, choice.finish_reason) == (alone.text, "length")
            scores = choice.logprobs.token_logprobs[1:]
            assert scores == pytest.approx(alone.logprobs.token_logprobs[1:], abs=1e-3)
            assert len(scores) == 12 * 16 - 1
        assert "has 200 tokens" in refusal(
            server.http.post(COMPLETE, json={"prompt": "a" * 200}), 400
        )


def test_a_bad_flag_is_one_line(server, capsys):
    for flag, message in {
        f"--port={server.port}": "cannot listen",
        "--api-key=": "not empty",
        "--adapter=folder": "NAME=PATH",
        "--cors-origin=localhost:3000": "a scheme and a host",
        "--served-model-name=": "is empty",
        "--max-queue=0": "--max-queue is 0",
    }.items():
        assert main(["serve", str(talker().folder), "--port=0", flag]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line


def test_a_second_stop_ends_the_replies_with_an_error():
    with served(talker().folder) as server:
        stream = server.chat(stream=True, max_tokens=8000, logit_bias={"2": -100})
        server.server.stop()
        threading.Timer(0.2, server.server.stop).start()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_sigterm_lets_a_reply_finish_and_exits_cleanly():
    command = [sys.executable, "-m", "kvext", "serve", talker().folder, "--port=0", "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            body = LONG | {"max_tokens": 500, "stream": True}
            with httpx.stream("POST", url + COMPLETE, json=body, trust_env=False) as response:
                process.send_signal(signal.SIGTERM)
                *_, last, done = filter(None, response.iter_lines())
            assert ('"finish_reason": "length"' in last, done) == (True, "data: [DONE]")
            assert process.wait(30) == 0
            logged = (
                r"127.0.0.1 POST /v1/completions 200 \S+s model=\S+ prompt=1 cached=0 new=500\n"
            )
            assert re.fullmatch(logged, process.stderr.read())
        finally:
            process.kill()
