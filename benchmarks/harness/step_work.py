"""A tiny model's steps through each front end, for a `Worker` to run in any checkout."""

import time
from collections.abc import Callable

import numpy as np
import torch

import kvext

PROMPT_TOKENS = 16
N_STEPS = 200


def _seconds_a_step(run: Callable[[int], None]) -> float:
    """Return the processor time of one more step. `run` makes that many tokens for each row.

    The time of a run of two tokens is taken off, so neither setting up nor the prefill counts.
    """
    start = time.process_time()
    run(2)
    middle = time.process_time()
    run(2 + N_STEPS)
    return ((time.process_time() - middle) - (middle - start)) / N_STEPS


class Work:
    """Each public method takes a number of rows, and returns the seconds of one greedy step."""

    def __init__(self, folder: str) -> None:
        torch.set_num_threads(1)
        self._model = kvext.Model(folder, "cpu")
        self._random = np.random.default_rng(0)

    def _prompts(self, n_rows: int) -> np.ndarray:
        """Return new prompts each time, so that none is found in the cache."""
        shape = n_rows, PROMPT_TOKENS
        return self._random.integers(self._model.vocab_size, size=shape, dtype=np.int32)

    def generator(self, n_rows: int) -> float:
        def run(n_new: int) -> None:
            length = PROMPT_TOKENS + n_new
            params = kvext.GeneratorParams(self._model)
            params.set_search_options(batch_size=n_rows, max_length=length, min_length=length)
            generator = kvext.Generator(self._model, params)
            generator.append_tokens(self._prompts(n_rows))
            while not generator.is_done():
                generator.generate_next_token()
            assert generator.token_count() == length

        return _seconds_a_step(run)

    def generate_many(self, n_rows: int) -> float:
        def run(n_new: int) -> None:
            prompts = self._prompts(n_rows).tolist()
            results = self._model.generate_many(prompts, n_new, min_length=PROMPT_TOKENS + n_new)
            assert [len(result.tokens) for result in results] == [n_new] * n_rows

        return _seconds_a_step(run)

    def engine(self, n_rows: int) -> float:
        def run(n_new: int) -> None:
            engine = kvext.Engine(self._model)
            buffer = engine.create_event_buffer(2 * n_rows)
            requests = [engine.create_request() for _ in range(n_rows)]
            for request, prompt in zip(requests, self._prompts(n_rows), strict=True):
                options = kvext.TurnOptions(request)
                options.set_max_generated_tokens(n_new)
                options.set_min_generated_tokens(n_new)
                request.begin_turn(prompt, options)
            n_events = 0
            while engine.has_pending_requests():
                n_events += len(engine.run(buffer))
            assert n_events == n_rows * n_new
            for request in requests:
                request.close()

        return _seconds_a_step(run)
