"""`model.chat` from many threads or tasks, beside `generate_many` on the same conversations."""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from tests import peer

N_CHATS = 32
OPTIONS = {"max_new_tokens": 48, "min_length": 1000}  # Every reply has the same length.
Outputs = list[list[int]]


class Chats:
    """Answers the same questions in each way. Every method returns the replies' tokens."""

    def __init__(self) -> None:
        self.model = kvext.Model(peer.hub_folder(SMOL_135M), "cpu")
        decode = kvext.Tokenizer(self.model).decode
        text = prose(64 * N_CHATS).reshape(N_CHATS, 64)
        self._questions = [decode(row[: 16 + index]) for index, row in enumerate(text)]
        self.longest_stall = 0.0  # of the event loop, in seconds

    def generate_many(self) -> Outputs:
        prompts = [{"messages": [{"role": "user", "content": each}]} for each in self._questions]
        return [result.tokens for result in self.model.generate_many(prompts, **OPTIONS)]

    def chat(self) -> Outputs:
        return self._in_threads(lambda question: self.model.chat(question, **OPTIONS).tokens)

    def stream_chat(self) -> Outputs:
        def read(question: str) -> list[int]:
            list(stream := self.model.stream_chat(question, **OPTIONS))
            return stream.reply.tokens

        return self._in_threads(read)

    def achat(self) -> Outputs:
        async def ask(question: str) -> list[int]:
            return (await self.model.achat(question, **OPTIONS)).tokens

        return asyncio.run(self._in_tasks(ask))

    def astream_chat(self) -> Outputs:
        async def read(question: str) -> list[int]:
            async for _ in (stream := self.model.astream_chat(question, **OPTIONS)):
                pass
            return stream.reply.tokens

        return asyncio.run(self._in_tasks(read))

    def _in_threads(self, ask: Callable[[str], list[int]]) -> Outputs:
        with ThreadPoolExecutor(N_CHATS) as pool:
            return list(pool.map(ask, self._questions))

    async def _in_tasks(self, ask: Callable[[str], Awaitable[list[int]]]) -> Outputs:
        replies = asyncio.gather(*map(ask, self._questions))
        while not replies.done():
            start = time.perf_counter()
            await asyncio.sleep(0.01)
            self.longest_stall = max(self.longest_stall, time.perf_counter() - start - 0.01)
        return list(await replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    chats = Chats()
    outputs = {}

    def speed(name: str) -> float:
        chats.model.release_cache()
        taken = seconds(lambda: outputs.update({name: getattr(chats, name)()}))
        return sum(map(len, outputs[name])) / taken

    names = "generate_many", "chat", "stream_chat", "achat", "astream_chat"
    speeds = medians({name: partial(speed, name) for name in names}, options.rounds)
    rows = []
    for name, own in speeds.items():
        n_equal = sum(a == b for a, b in zip(outputs[name], outputs[names[0]], strict=True))
        rows.append([name, f"{own:.0f}", f"{own / speeds[names[0]]:.2f}", str(n_equal)])
    print_table(["call", "tokens/s", "ratio", "equal replies"], rows)
    print(f"The event loop's longest stall was {chats.longest_stall * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
