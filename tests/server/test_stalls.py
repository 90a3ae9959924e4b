"""Clients that send too much, send too slowly, or do not read."""

import contextlib
import json
import logging
import threading
import tracemalloc

import openai
import pytest

from kvext.errors import InputError
from kvext.scheduling.scheduler import Scheduler
from kvext.server import answering, connections, running
from kvext.text.lengths import encoded_within
from tests.checkpoints import talker
from tests.server.serving import raw_request, refusal, sending, served, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# This has a long answer, since each choice repeats the prompt.
LOUD = {"prompt": "\x01" * 8000, "echo": True, "max_tokens": 0, "n": 128}
ZEROS = [0] * 200_000
KEYS = dict.fromkeys(map("k{}".format, range(90_000)), "a")


@pytest.fixture(scope="module")
def server():
    with served(talker().folder, "--max-queue=128") as own:
        yield own


def read_until_closed(connection):
    """Read all that the server sends. The socket's timeout raises if it never hangs up."""
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 20):
            pass


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"messages": [user(ZEROS)]}, "messages.0.content.0"),
        (CHAT, {"messages": [user("a") | {"tool_calls": ZEROS}]}, "messages.0.tool_calls.0"),
        (CHAT, {"messages": [{}] * 200_000}, "100000 objects"),
        (CHAT, {"messages": [user("")] * 10_001}, "at most 10000"),
        *[(CHAT, {name: ZEROS}, name) for name in ("stop", "tools", "modalities")],
        (CHAT, {"logit_bias": KEYS}, "the limit is 4096"),
        (CHAT, KEYS, "does not support k0"),
        (RESPONSES, {"messages": None, "input": [user(ZEROS)]}, "input.0.content.0"),
        (MESSAGES, {"max_tokens": 1, "messages": [user(ZEROS)]}, "messages.0.content.0"),
        (MESSAGES, {"max_tokens": 1, "system": ZEROS}, "system.0"),
    ],
)
def test_a_huge_bad_body_is_refused_without_an_error_for_each_item(server, path, fields, name):
    body = json.dumps({"messages": [user("a")]} | fields).encode()
    tracemalloc.start()
    try:
        response = server.http.post(path, content=body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]
    assert peak < 40e6


def test_braces_inside_a_text_do_not_count_as_objects(server):
    body = {"messages": [user("a") | {"note": '{"a": [' * 100_000}], "max_tokens": 1}
    assert server.http.post(CHAT, json=body).status_code == 200


def test_a_text_that_cannot_fit_is_refused_after_encoding_about_a_context_of_it():
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return [0] * (len(text) // 10)

    with pytest.raises(InputError, match="the context holds 20000"):
        encoded_within("a", encode, "a" * 3_900_000, 20_000)
    assert sum(sizes) < 250_000
    assert len(encoded_within("a", encode, "a" * 200_000, 20_000)) == 20_000


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        ({"properties": {f"p{n}": {"pattern": f"a{n}"} for n in range(65)}}, "64 different"),
        ({"patternProperties": {f"a{n}": {} for n in range(65)}}, "64 different"),
        ({"pattern": "a" * 1025}, "1024 characters"),
        ({"anyOf": [{"anyOf": [{}] * 500}] * 5}, "2048 JSON objects"),
        ({"required": list(map(str, range(513)))}, "512 items"),
        ({"properties": dict.fromkeys(map(str, range(513)), True)}, "512 items"),
        ({"enum": list(range(10_000))}, "10000 JSON values"),
    ],
)
def test_a_schema_that_is_slow_to_compile_is_refused(server, schema, limit):
    function = {"name": "f", "parameters": schema}
    for fields in (
        {"tools": [{"type": "function", "function": function | {"strict": True}}]},
        {"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ):
        assert limit in refusal(
            server.http.post(CHAT, json={"messages": [user("a")]} | fields), 400
        )


def test_a_strict_schema_that_takes_exponential_time_gives_up(server, monkeypatch):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    text = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    server.script(monkeypatch, text)
    assert server.chat(tools=tools, max_tokens=99).choices[0].message.content == text


@pytest.mark.parametrize(("path", "ping"), [(CHAT, ": ping"), (MESSAGES, "event: ping")])
def test_a_stream_has_headers_and_pings_before_its_first_token(server, monkeypatch, path, ping):
    may_step = threading.Event()
    step = Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda self: may_step.wait(60) and step(self))
    monkeypatch.setattr(answering, "PING_INTERVAL", 0.01)
    body = {"messages": [user("a")], "max_tokens": 1, "stream": True}
    with server.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert ping in lines
        may_step.set()
        assert any("length" in line or "max_tokens" in line for line in lines)


def test_clients_that_never_finish_sending_fill_the_queue_and_are_dropped(monkeypatch):
    request = raw_request({"prompt": "a"})
    with served(talker().folder, "--max-queue=2") as server:
        with sending(server.port, request[:-1]), sending(server.port, request[:-1]):
            server.wait_for("queue_places", 2)
            with pytest.raises(openai.RateLimitError):
                server.chat()
        server.wait_for("queue_places", 0)
        monkeypatch.setattr(connections, "STALL_TIMEOUT", 0.2)
        for sent in b"", request[:20], request[:-1], request + request[:-1]:
            with sending(server.port, sent) as connection:
                read_until_closed(connection)
        server.wait_for("queue_places", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_holds_its_places_until_it_is_dropped(
    server, monkeypatch, stream
):
    n_replies = server.metric("reply_seconds_count")
    with sending(server.port, raw_request(LOUD | {"stream": stream})):
        server.wait_for("reply_seconds_count", n_replies + 128)
        assert server.metric("cache_used_bytes") == 0
        with pytest.raises(openai.RateLimitError):
            server.chat()
    server.wait_for("queue_places", 0)

    monkeypatch.setattr(connections, "STALL_TIMEOUT", 0.5)
    with sending(server.port, raw_request(LOUD | {"stream": stream})):
        server.wait_for("reply_seconds_count", n_replies + 256)
        server.wait_for("queue_places", 0)


def test_stopping_with_stalled_clients_is_quiet(monkeypatch, caplog):
    monkeypatch.setattr(running, "_LAST_READ", 0.1)
    caplog.set_level(logging.WARNING)
    with contextlib.ExitStack() as clients, served(talker().folder, "--max-queue=300") as server:
        monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
        for data in raw_request(LOUD), raw_request(LOUD | {"stream": True}), raw_request(LOUD)[:-1]:
            clients.enter_context(sending(server.port, data))
        server.wait_for("reply_seconds_count", 256)
        server.wait_for("queue_places", 257)
    assert not caplog.records
