"""A server's memory and pages over many requests to all routes, among clients that misbehave."""

import argparse
import contextlib
import json
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import servers
from benchmarks.harness.measure import hardware, print_table
from benchmarks.harness.workload import SMOL_135M
from kvext.server.connections import STALL_TIMEOUT

_CHAT = "/v1/chat/completions"
_COMPLETE = "/v1/completions"
_RESPONSES = "/v1/responses"
_MESSAGES = "/v1/messages"
_ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def request(number: int) -> tuple[str, dict[str, Any]]:
    draw = random.Random(number)
    schema = {"properties": {"n": {"const": number}}, "required": ["n"]}
    form = {"type": "json_schema", "schema": schema}
    function = {"name": "count", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    path, own = draw.choice(
        [
            (_CHAT, {"n": 2, "logprobs": True, "top_logprobs": 3, "stop": "."}),
            (_CHAT, {"tools": tools, "tool_choice": "required"}),
            (_CHAT, {"temperature": -1}),
            (_COMPLETE, {"prompt": [f"{number} is", "It was"], "frequency_penalty": 1}),
            (_COMPLETE, {"prompt": f"{number} is a number", "echo": True, "logprobs": 1}),
            (_RESPONSES, {"cache_salt": str(number % 3)}),
            (_RESPONSES, {"tools": [{"type": "function", **function}], "text": {"format": form}}),
            (_MESSAGES, {"system": "Be brief.", "stop_sequences": ["."]}),
            (_MESSAGES, {"output_config": {"format": form}}),
        ]
    )
    body = {"stream": draw.random() < 0.5}
    body["max_output_tokens" if path == _RESPONSES else "max_tokens"] = draw.randint(1, 12)
    if path != _COMPLETE:
        asked = [{"role": "user", "content": f"Tell me about {draw.randrange(10**4)}."}]
        body["input" if path == _RESPONSES else "messages"] = asked
    return path, body | own


def send(client: httpx.Client, stalled: list[socket.socket], number: int) -> str:
    """Send one request, and say what became of it. One in ten comes from a bad client."""
    if number % 10:
        path, body = request(number)
        response = client.post(path, json=body)
        has_failed = response.is_success and '"error": {' in response.text
        return "failed" if has_failed else str(response.status_code)

    kind = number // 10 % 6
    body = {"prompt": f"{number},", **_ENDLESS}
    if kind == 0:
        with contextlib.suppress(httpx.ReadTimeout):
            client.post(_COMPLETE, json=body, timeout=0.5)
    elif kind == 1:
        with client.stream("POST", _COMPLETE, json=body | {"stream": True}) as response:
            next(response.iter_lines())
    elif kind == 2:
        bad = {"max_tokens": 1, "messages": [{"role": "user", "content": [0] * 850_000}]}
        return str(client.post(random.choice([_CHAT, _MESSAGES]), json=bad).status_code)
    elif kind == 3:
        return str(client.post(_RESPONSES, json={"input": "word " * 100_000}).status_code)
    else:
        # One client never sends its last byte. The other never reads its long answer.
        loud = {"prompt": " " * 30_000, "echo": True, "max_tokens": 0, "n": 8}
        text = json.dumps(loud | {"user": "a" * 3_000_000} if kind == 4 else loud).encode()
        head = (
            f"POST {_COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        )
        stalled.append(connection := socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((client.base_url.host, client.base_url.port))
        connection.sendall(head.encode() + (text[:-1] if kind == 4 else text))
        return "stalled"
    return "dropped"


def enforce_cap(process: psutil.Process, n_bytes: float, is_done: threading.Event) -> None:
    """Kill the server if its resident memory passes the cap, as a container would."""
    while not is_done.wait(0.02):
        if process.memory_info().rss > n_bytes:
            process.kill()
            return


def gauges(client: httpx.Client) -> dict[str, float]:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {family.name: family.samples[0].value for family in families if family.samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--cap", type=float, default=1.5e9, help="bytes of resident memory")
    options, flags = parser.parse_known_args()  # The rest are the server's.
    outcomes = Counter()
    rows = []
    stalled = []
    is_done = threading.Event()
    with (
        servers.kvext_serve(options.model, *flags) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        process = psutil.Process(server.process.pid)
        threading.Thread(
            target=enforce_cap, args=(process, options.cap, is_done), daemon=True
        ).start()

        def note(label: str) -> None:
            found = gauges(client)
            sizes = process.memory_info().rss, found["kvext_cache_reserved_bytes"]
            held = found["kvext_cache_used_bytes"], found["kvext_queue_places"]
            rows.append(
                [label, *(f"{size / 1e6:.0f}" for size in sizes), *(f"{x:.0f}" for x in held)]
            )

        n_each = options.requests // 8
        for start in range(0, 8 * n_each, n_each):
            outcomes.update(pool.map(partial(send, client, stalled), range(start, start + n_each)))
            time.sleep(1)  # for the step that is under way
            note(str(start + n_each))
        time.sleep(2 * STALL_TIMEOUT + 1)
        note("after the timeouts")
        is_done.set()
    print(f"{options.model} on {hardware()}; {dict(outcomes)}; exit {server.process.returncode}")
    print_table(["requests", "resident MB", "pool MB", "bytes held", "places held"], rows)


if __name__ == "__main__":
    main()
