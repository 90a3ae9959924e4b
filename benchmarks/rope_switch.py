"""The cost of crossing the rope threshold, beside a fresh prefill of the same tokens."""

import numpy as np
import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from tests import random_models

# Phi-3-mini's heads and threshold, at a width and depth that prefill in seconds on a CPU.
CONFIG = random_models.PHI3_MINI | {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}


def crossing(model: kvext.Model, rounds: int) -> tuple[dict[str, float], float]:
    """The median seconds of a crossing and of a fresh prefill, and how far their logits differ."""
    tokens, logits = np.random.default_rng(0).integers(1000, size=4097), {}

    def cost(name: str, n_cached: int) -> float:
        with kvext.Generator(model, kvext.GeneratorParams(model)) as generator:
            if n_cached:
                generator.append_tokens(tokens[:n_cached])
            time = seconds(lambda: generator.append_tokens(tokens[n_cached:]))
            logits[name] = generator.get_logits()
        return time

    times = medians(
        {"crossing": lambda: cost("crossing", 4096), "fresh": lambda: cost("fresh", 0)}, rounds
    )
    return times, float(np.abs(logits["crossing"] - logits["fresh"]).max())


def main() -> None:
    torch.set_num_threads(2)
    model = kvext.Model(
        random_models.write("phi3-narrow", CONFIG), device="cpu", prefix_cache=False
    )
    times, difference = crossing(model, rounds=7)
    print(f"From 4096 to 4097 tokens on {hardware()}")
    figures = [f"{x:.2f}" for x in (*times.values(), times["crossing"] / times["fresh"])]
    print_table(
        ["crossing, s", "fresh prefill, s", "ratio", "logit difference"],
        [[*figures, f"{difference:g}"]],
    )


if __name__ == "__main__":
    main()
