"""Chats with n-gram speculation beside the same chats without it, alone and under load."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M
from tests import peer

SUBJECTS = "rainbows", "inflation", "volcanoes", "vaccines", "tides", "compilers", "bread", "chess"
REQUESTS = "Explain {} to a child.", "Write a short story about {}."
QUESTIONS = [request.format(subject) for subject in SUBJECTS for request in REQUESTS]
OPTIONS = {"max_new_tokens": 96, "temperature": 0.7, "random_seed": 0}


def speed(
    model: kvext.Model, n_chats: int, ngram_size: int, replies: dict[int, list[list[int]]]
) -> float:
    """Return tokens a second with `n_chats` chats at a time, and note the replies' tokens."""

    def ask(question: str) -> list[int]:
        return model.chat(question, speculation={"ngram_size": ngram_size}, **OPTIONS).tokens

    def ask_all() -> None:
        with ThreadPoolExecutor(n_chats) as pool:
            replies[ngram_size] = list(pool.map(ask, QUESTIONS[: max(n_chats, 4)]))

    taken = seconds(ask_all)
    return sum(map(len, replies[ngram_size])) / taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    rows = []
    for quantize, n_chats in itertools.product([None, "int4"], [1, len(QUESTIONS)]):
        model = kvext.Model(
            peer.hub_folder(SMOL_135M), "cpu", quantize=quantize, prefix_cache=False
        )
        replies: dict[int, list[list[int]]] = {}
        races = {size: partial(speed, model, n_chats, size, replies) for size in (0, 3)}
        without, with_drafts = medians(races, options.rounds).values()
        n_equal = sum(a == b for a, b in zip(*replies.values(), strict=True))
        figures = (
            f"{without:.0f}",
            f"{with_drafts / without:.2f}",
            f"{n_equal} of {len(replies[0])}",
        )
        rows.append([quantize or "default", str(n_chats), *figures])
    print_table(["weights", "chats", "tokens/s without", "ratio with", "equal replies"], rows)


if __name__ == "__main__":
    main()
