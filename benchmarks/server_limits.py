"""What oversized requests cost a server: the time to answer, memory, and the delay of others."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

from benchmarks.harness import servers
from benchmarks.harness.measure import hardware, print_table

_HI = {"role": "user", "content": "Hi"}


def bodies() -> dict[str, dict[str, Any]]:
    zeros = [0] * 1_300_000

    def strict(n_patterns: int) -> dict[str, Any]:
        keys = {
            f"k{n}": {"type": "string", "pattern": rf"^\w{{1,20}}{n}$"} for n in range(n_patterns)
        }
        function = {"name": "f", "parameters": {"properties": keys}, "strict": True}
        return {"tools": [{"type": "function", "function": function}], "max_tokens": 1}

    return {
        "2.6 MB of zeros as `content`": {"messages": [_HI | {"content": zeros}]},
        "the same as `stop`": {"stop": zeros},
        "the same as `tool_calls`": {"messages": [_HI | {"tool_calls": zeros}]},
        "2.6 MB of `logit_bias`": {"logit_bias": dict.fromkeys(range(230_000), "")},
        "a prompt of 3.9 MB": {"messages": [_HI | {"content": "word " * 780_000}]},
        "a prompt of 2 MB": {"messages": [_HI | {"content": "word " * 400_000}]},
        "a strict tool with 2000 patterns": strict(2000),
        "one with 64, which is served": strict(64),
    }


def measured(client: httpx.Client, process: psutil.Process, fields: dict[str, Any]) -> list[str]:
    body = json.dumps({"messages": [_HI]} | fields, separators=(",", ":"))
    before = peak = process.memory_info().rss
    longest = 0.0
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(client.post, "/v1/chat/completions", content=body)
        while not sent.done():
            longest = max(longest, client.get("/health").elapsed.total_seconds())
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    response = sent.result()
    seconds = response.elapsed.total_seconds()
    return [
        str(response.status_code),
        f"{seconds:.2f}",
        f"{(peak - before) / 1e6:.0f}",
        f"{longest:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    options = parser.parse_args()
    with (
        servers.kvext_serve(options.model) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        process = psutil.Process(server.process.pid)
        measured(client, process, {"max_tokens": 1})
        rows = [[name, *measured(client, process, fields)] for name, fields in bodies().items()]
    print(f"{options.model} on {hardware()}")
    print_table(["request", "status", "seconds", "more memory, MB", "slowest `/health`, s"], rows)


if __name__ == "__main__":
    main()
