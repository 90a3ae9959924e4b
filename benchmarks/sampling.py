"""Drawing one token from a vocabulary of 200,000, beside a full sort in torch."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from kvext.sampling.candidates import candidates

VOCAB_SIZE = 200_000
PROMPT = "The harbour town woke slowly in winter, and by eight the ferry had left for the islands."


def real_logits() -> np.ndarray:
    """SmolLM2's at each token of a sentence, widened with more of its own less likely half."""
    model = kvext.Model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(kvext.Tokenizer(model).encode(PROMPT))
    random, rows = np.random.default_rng(0), []
    for row in generator.get_output("logits")[0]:
        filler = random.choice(row[row < np.median(row)], VOCAB_SIZE - len(row))
        rows.append(
            random.permutation(np.concatenate([row, filler + random.normal(0, 0.01, len(filler))]))
        )
    return np.array(rows, np.float32)


def mean_seconds(work: Callable[[np.ndarray], object], logits: np.ndarray) -> float:
    return statistics.mean(seconds(partial(work, row)) for row in logits)


def main() -> None:
    torch.set_num_threads(2)
    logits = real_logits()
    works = {
        "top_k=50": lambda row: candidates(row, top_k=50).draw(0.5),
        "top_p=0.9": lambda row: candidates(row, top_p=0.9).draw(0.5),
        "sort": lambda row: torch.from_numpy(row).sort(),
    }
    times = medians({name: partial(mean_seconds, work, logits) for name, work in works.items()}, 9)
    sort = times.pop("sort")
    rows = [
        [name, f"{t * 1e6:.0f}", f"{sort * 1e6:.0f}", f"{sort / t:.0f}"]
        for name, t in times.items()
    ]
    print(f"{VOCAB_SIZE} logits on {hardware()}")
    print_table(["setting", "kvext, µs", "torch.sort alone, µs", "ratio"], rows)


if __name__ == "__main__":
    main()
