"""Loading, prefill and decode, for a `Worker` to run in any checkout."""

import statistics
import time
from typing import Any

import torch

import kvext

STEPS = 16


class Work:
    """Each method returns its seconds."""

    def __init__(self, folder: str, threads: int, quantize: str | None) -> None:
        torch.set_num_threads(threads)
        self._folder = folder
        self._quantize = quantize
        self._prefilled: dict[tuple[int, int], kvext.Generator] = {}

    def load(self) -> float:
        start = time.perf_counter()
        self._model = kvext.Model(self._folder, "cpu", quantize=self._quantize, prefix_cache=False)
        self._prefilled.clear()
        return time.perf_counter() - start

    def prefill(self, prompt: list[int], n_samples: int = 1) -> float:
        length = len(prompt) + STEPS + 3
        options: dict[str, Any] = {"max_length": length, "min_length": length, "do_sample": False}
        if n_samples > 1:
            options |= {"num_return_sequences": n_samples, "do_sample": True, "top_k": 50}
        params = kvext.GeneratorParams(self._model)
        params.set_search_options(**options)
        generator = self._prefilled[len(prompt), n_samples] = kvext.Generator(self._model, params)
        start = time.perf_counter()
        generator.append_tokens(prompt)
        return time.perf_counter() - start

    def decode(self, prompt: list[int], n_samples: int = 1) -> float:
        """Return the median seconds of a step. The prompt is computed only at the first call."""
        if (len(prompt), n_samples) not in self._prefilled:
            self.prefill(prompt, n_samples)
        with self._prefilled[len(prompt), n_samples].fork() as generator:
            generator.generate_next_token()  # Its logits are known.
            times = []
            for _ in range(STEPS):
                start = time.perf_counter()
                generator.generate_next_token()
                times.append(time.perf_counter() - start)
        return statistics.median(times)
