"""Work on one long document, for `benchmarks.harness.earlier` to run at any commit."""

import time
from typing import Any

import torch

import kvext

STEPS = 8


class Work:
    """Each method returns its seconds, and results to compare."""

    def __init__(self, folder: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = kvext.Model(folder, "cpu", max_cache_bytes=1 << 30)

    def step(self, prompt: list[int], options: dict[str, Any]) -> tuple[float, list[list[int]]]:
        params, length = kvext.GeneratorParams(self._model), len(prompt) + STEPS + 4
        params.set_search_options(max_length=length, min_length=length, **options)
        generator = kvext.Generator(self._model, params)
        generator.append_tokens(prompt)
        for _ in range(2):  # the first needs no pass, and the second records one
            generator.generate_next_token()
        start = time.perf_counter()
        for _ in range(STEPS):
            generator.generate_next_token()
        return (time.perf_counter() - start) / STEPS, generator.get_next_tokens()[:, None].tolist()

    def questions(self, prompts: list[list[int]], n_new: int) -> tuple[float, list[list[int]]]:
        start, length = time.perf_counter(), max(map(len, prompts)) + n_new
        results = self._model.generate_many(prompts, n_new, do_sample=False, min_length=length)
        tokens = [list(map(int, result.tokens)) for result in results]
        return time.perf_counter() - start, tokens
