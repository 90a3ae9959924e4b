"""`kvext serve` beside llama-server and `generate_many`: chats that share a long system prompt and
edit their last turn."""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import httpx
import torch

import kvext
from benchmarks.harness import earlier, servers
from benchmarks.harness.measure import hardware, print_table
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import to_gguf
from tests import peer

N_CLIENTS, N_SYSTEM, N_ASKED, N_NEW = 8, 2000, 24, 48
EDITS = False, False, True, False, True  # whether each turn replaces the one before it
NO_END = {"0": -100, "1": -100, "2": -100}  # so that every engine writes as many tokens
Messages = list[dict[str, str]]
# For the chats of one turn: each one's reply, and its seconds to the first token.
Engine = Callable[[list[Messages]], list[tuple[str, float]]]


def with_vocabulary(folder: Path, into: Path = peer.EXPORTS) -> Path:
    def vocabulary(writer: gguf.GGUFWriter) -> None:
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        ids, n_special = definition["model"]["vocab"], len(definition["added_tokens"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(ids, key=ids.get))
        writer.add_token_types([3] * n_special + [1] * (len(ids) - n_special))
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    into.mkdir(parents=True, exist_ok=True)
    to_gguf.write_f16(folder, str(path := into / "served-F16.gguf"), vocabulary)
    return path


def streamed(client: httpx.Client, messages: Messages) -> tuple[str, float]:
    body = {"messages": messages, "max_tokens": N_NEW, "temperature": 0, "logit_bias": NO_END}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    text, first, start = "", 0.0, time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                text += "".join(each["delta"].get("content") or "" for each in chunk["choices"])
                first = first or (time.perf_counter() - start) * bool(text)
    assert chunk["usage"]["completion_tokens"] == N_NEW
    return text, first


def over_http(client: httpx.Client, chats: list[Messages]) -> list[tuple[str, float]]:
    with ThreadPoolExecutor(len(chats)) as pool:
        return list(pool.map(partial(streamed, client), chats))


def in_process(model: kvext.Model, chats: list[Messages]) -> list[tuple[str, float]]:
    results = model.generate_many(({"messages": own} for own in chats), N_NEW, logit_bias=NO_END)
    return [(result.text.removeprefix(" "), 0.0) for result in results]


def play(engine: Engine, number: int) -> dict[str, Any]:
    """Each round has another system prompt, which no cache holds at its start."""
    decode, text = kvext.Tokenizer(SMOL_135M).decode, prose(4096)
    system = {"role": "system", "content": f"{number}. {decode(text[:N_SYSTEM])}"}
    chats, times, firsts, replies = [[system] for _ in range(N_CLIENTS)], [], [], []
    for turn, is_edit in enumerate(EDITS):
        for client, chat in enumerate(chats):
            at = N_SYSTEM + (turn * N_CLIENTS + client) * N_ASKED
            del chat[len(chat) - 2 * is_edit :]
            chat.append({"role": "user", "content": f"Explain: {decode(text[at:][:N_ASKED])}"})
        start = time.perf_counter()
        answers = engine(chats)
        times.append(time.perf_counter() - start)
        for chat, (reply, first) in zip(chats, answers, strict=True):
            chat.append({"role": "assistant", "content": reply})
            firsts.append(first)
            replies.append(reply.strip())
    return {
        "tokens/s": N_CLIENTS * N_NEW / statistics.mean(times),
        "median s to the first token": statistics.median(firsts),
        "tokens/s after the first turn": N_CLIENTS * N_NEW / statistics.mean(times[1:]),
        "replies": replies,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--flash", nargs="+", default=["on", "off"], help="llama-server's settings")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", metavar="CHECKOUT", help="also serve from a commit or a folder")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    folder, threads = peer.hub_folder(SMOL_135M), ["--threads", options.threads]
    theirs = [options.llama_server, "-m", with_vocabulary(folder), *threads, "--log-disable"]
    theirs += ["--parallel", N_CLIENTS, "--ctx-size", N_CLIENTS * 2560]
    starts = {"kvext serve": servers.kvext_serve(folder, *threads)}
    if options.beside:
        root = earlier.built(options.beside)
        starts[f"kvext serve, {options.beside}"] = servers.kvext_serve(folder, *threads, root=root)
    for flash in options.flash:
        starts[f"llama-server, flash {flash}"] = servers.running(*theirs, "--flash-attn", flash)
    model = kvext.Model(folder, "cpu", max_cache_bytes=1 << 30)
    with contextlib.ExitStack() as stack:
        engines: dict[str, Engine] = {"generate_many": partial(in_process, model)}
        for name, start in starts.items():
            client = httpx.Client(base_url=stack.enter_context(start).url, timeout=600)
            engines[name] = partial(over_http, stack.enter_context(client))
        rounds = [{k: play(own, n) for k, own in engines.items()} for n in range(options.rounds)]
    columns, rows = list(rounds[0]["kvext serve"])[:-1], []
    for name in engines:
        figures = (statistics.median(each[name][column] for each in rounds) for column in columns)
        pairs = [
            zip(r[name]["replies"], r["generate_many"]["replies"], strict=True) for r in rounds
        ]
        same = [ours == own for each in pairs for ours, own in each]
        rows.append(
            [name, *(f"{x:.3g}" if x else "" for x in figures), f"{sum(same)} of {len(same)}"]
        )
    print(f"{SMOL_135M} on {hardware()}")
    print_table(["engine", *columns, "replies equal to generate_many's"], rows)


if __name__ == "__main__":
    main()
