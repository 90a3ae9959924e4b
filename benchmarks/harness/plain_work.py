"""Loading, prefill and decode, for a `Worker` to run in any checkout."""

import time

import torch

import kvext

STEPS = 16


class Work:
    """Each method returns its seconds."""

    def __init__(self, folder: str, threads: int, quantize: str | None) -> None:
        torch.set_num_threads(threads)
        self._folder, self._quantize = folder, quantize

    def load(self) -> float:
        start = time.perf_counter()
        self._model = kvext.Model(self._folder, "cpu", quantize=self._quantize, prefix_cache=False)
        return time.perf_counter() - start

    def prefill(self, prompt: list[int]) -> float:
        params, length = kvext.GeneratorParams(self._model), len(prompt) + STEPS + 2
        params.set_search_options(max_length=length, min_length=length, do_sample=False)
        self._generator, start = kvext.Generator(self._model, params), time.perf_counter()
        self._generator.append_tokens(prompt)
        return time.perf_counter() - start

    def decode(self, prompt: list[int]) -> float:
        self.prefill(prompt)
        self._generator.generate_next_token()  # its logits are known
        start = time.perf_counter()
        for _ in range(STEPS):
            self._generator.generate_next_token()
        return time.perf_counter() - start
