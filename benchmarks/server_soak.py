"""A server's memory and pages over many mixed requests, a tenth of which are dropped midway."""

import argparse
import contextlib
import random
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

_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"


def request(number: int) -> tuple[str, dict[str, Any]]:
    draw, schema = (
        random.Random(number),
        {"properties": {"n": {"const": number}}, "required": ["n"]},
    )
    asked = [{"role": "user", "content": f"Tell me about {draw.randrange(10**4)}."}]
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
    path, own = draw.choice(
        [
            (_CHAT, {}),
            (_CHAT, {"n": 2, "logprobs": True, "top_logprobs": 3, "stop": "."}),
            (
                _CHAT,
                {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            ),
            (_CHAT, {"tools": tools, "tool_choice": "required"}),
            (_CHAT, {"temperature": -1}),
            (_COMPLETE, {"prompt": [f"{number} is", "It was"], "frequency_penalty": 1}),
            (_COMPLETE, {"prompt": f"{number} is a number", "echo": True, "logprobs": 1}),
        ]
    )
    usual = {"max_tokens": draw.randint(1, 12), "stream": draw.random() < 0.5}
    return path, usual | ({"messages": asked} if path == _CHAT else {}) | own


def send(client: httpx.Client, number: int) -> str:
    if number % 10:
        path, body = request(number)
        response = client.post(path, json=body)
        return (
            "failed"
            if '{"error"' in response.text and response.is_success
            else str(response.status_code)
        )
    body = {"prompt": f"{number},", "max_tokens": 4000, "logit_bias": {"0": -100, "2": -100}}
    if number % 20:
        with contextlib.suppress(httpx.ReadTimeout):
            client.post(_COMPLETE, json=body, timeout=0.5)
    else:
        with client.stream("POST", _COMPLETE, json=body | {"stream": True}) as response:
            next(response.iter_lines())
    return "dropped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--requests", type=int, default=2000)
    options, flags = parser.parse_known_args()  # the rest are the server's
    outcomes, rows, stretch = Counter(), [], options.requests // 8
    with (
        servers.kvext_serve(options.model, *flags) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        for start in range(0, 8 * stretch, stretch):
            outcomes.update(pool.map(partial(send, client), range(start, start + stretch)))
            time.sleep(1)  # for the step that is under way
            families = text_string_to_metric_families(client.get("/metrics").text)
            found = {family.name: family.samples[0].value for family in families if family.samples}
            resident = psutil.Process(server.process.pid).memory_info().rss
            pool_size, used = (found[f"kvext_cache_{kind}_bytes"] for kind in ("reserved", "used"))
            sizes = f"{resident / 1e6:.0f}", f"{pool_size / 1e6:.0f}", f"{used:.0f}"
            rows.append([str(start + stretch), *sizes])
    print(f"{options.model} on {hardware()}; {dict(outcomes)}; exit {server.process.returncode}")
    print_table(["requests", "resident MB", "pool MB", "bytes held"], rows)


if __name__ == "__main__":
    main()
