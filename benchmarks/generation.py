"""Prefill and decode on the CPU, beside onnxruntime-genai's fp32."""

import argparse
import statistics
from functools import partial
from pydoc_data import topics
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import kvext
from benchmarks import peer
from benchmarks.measure import ReadBandwidth, hardware, medians, print_table, seconds

STEPS = 32


class Engine:
    """The same script drives both libraries."""

    def __init__(self, library: ModuleType, model: Any, prompt: NDArray[np.int32]) -> None:
        params = library.GeneratorParams(model)
        length = len(prompt) + STEPS + 2
        params.set_search_options(max_length=length, min_length=length, do_sample=False)
        self._new_generator = partial(library.Generator, model, params)
        self._prompt = prompt

    def prefill(self) -> float:
        self._generator = self._new_generator()
        return len(self._prompt) / seconds(lambda: self._generator.append_tokens(self._prompt))

    def decode(self) -> float:
        self._generator.rewind_to(len(self._prompt) - 1)
        self._generator.append_tokens(self._prompt[-1:])
        self._generator.generate_next_token()  # chooses from the logits that it already has
        return 1 / statistics.mean(
            seconds(self._generator.generate_next_token) for _ in range(STEPS)
        )

    def log_probabilities(self, continuation: NDArray[np.int32]) -> torch.Tensor:
        self._generator.rewind_to(len(self._prompt))
        logits = []
        for token in continuation:
            self._generator.append_tokens([token])
            logits.append(self._generator.get_logits()[0, 0])
        return torch.tensor(np.array(logits)).double().log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    model = kvext.Model(options.model, device="cpu")
    theirs = peer.load(peer.exported(options.model), options.threads)
    weight_bytes = (peer.hub_folder(options.model) / "model.safetensors").stat().st_size
    # English prose that every Python has: its language reference.
    prose = kvext.Tokenizer(model).encode(" ".join(topics.topics["specialnames"].split()))
    bandwidth, rows = ReadBandwidth(), []
    for context in options.contexts:
        prompt, continuation = np.split(np.resize(prose, context + STEPS), [context])
        engines = {
            "ours": Engine(kvext, model, prompt),
            "peer": Engine(peer.module(), theirs, prompt),
        }
        prefill = medians({name: e.prefill for name, e in engines.items()}, options.rounds)
        decoders = {name: engine.decode for name, engine in engines.items()}
        decode = medians(decoders | {"memory": bandwidth}, 3 * options.rounds)
        share = decode["ours"] * (weight_bytes + model.cache_stats().used_bytes) / decode["memory"]
        ours, exact = (engine.log_probabilities(continuation) for engine in engines.values())
        kl = (exact.exp() * (exact - ours)).sum(1).mean()
        for work, speed, notes in [
            ("prefill", prefill, ["", ""]),
            (
                "decode at",
                decode,
                [f"{share:.0%} of {decode['memory'] / 1e9:.0f} GB/s", f"{kl:.0e}"],
            ),
        ]:
            figures = f"{speed['ours']:.0f}", f"{speed['peer']:.0f}"
            rows.append(
                [f"{work} {context}", *figures, f"{speed['ours'] / speed['peer']:.2f}", *notes]
            )
        del engines, decoders
    print(f"{options.model} on {hardware()}; tokens/s")
    print_table(["work", "kvext", "onnxruntime-genai", "ratio", "read bandwidth", "KL"], rows)


if __name__ == "__main__":
    main()
