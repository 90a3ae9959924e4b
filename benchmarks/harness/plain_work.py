"""Loading, prefill and decode, for `benchmarks.harness.earlier` to run at any commit."""

import gc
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

    def divergences(self, texts: list[list[int]]) -> list[float]:
        """No seconds, but each text's mean KL from reference precision, then the weights' bytes."""
        self.load()
        exact, found = kvext.Model(self._folder, "cpu", "float32"), []
        for text in texts:
            logs = []
            for model in exact, self._model:
                generator = kvext.Generator(model, kvext.GeneratorParams(model))
                generator.append_tokens(text)
                logs.append(torch.from_numpy(generator.get_output("logits")[0]).log_softmax(1))
            found.append(float((logs[0].exp() * (logs[0] - logs[1])).sum(1).mean()))
        # No public name gives them, and the private ones have moved.
        [backend] = [
            x for x in gc.get_objects() if type(x).__name__ == "CpuBackend" and x._quantize
        ]
        return [*found, backend.weight_bytes]
