"""Counts the bytecodes and calls in a decode step. Unlike times, they do not vary with the load."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import kvext
from benchmarks.harness.measure import print_table
from benchmarks.step_time import TINY
from tests import random_models

N_STEPS = 16  # a page, so that the work at a page's end counts in its share
Step = Callable[[], object]


class Counts:
    """Holds the bytecodes and the calls of each Python function, and the calls of each C one."""

    def __init__(self, step: Step) -> None:
        self.bytecodes: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.c_calls: Counter[str] = Counter()
        for _ in range(3):  # The first steps run the prompts, and record the pass.
            step()
        sys.settrace(self._trace)
        sys.setprofile(self._profile)
        for _ in range(N_STEPS):
            step()
        sys.setprofile(None)
        sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        frame.f_trace_opcodes = True
        counter = {"call": self.calls, "opcode": self.bytecodes}.get(event)
        if counter is not None:
            counter[f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"] += 1
        return self._trace

    def _profile(self, _: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self.c_calls[function.__qualname__] += 1


def generator_step(model: kvext.Model, n_rows: int, samples: bool) -> Step:
    params = kvext.GeneratorParams(model)
    params.set_search_options(do_sample=samples, random_seed=0, num_return_sequences=n_rows)
    generator = kvext.Generator(model, params)
    generator.append_tokens(range(16))
    return generator.generate_next_token


def engine_step(model: kvext.Model, n_rows: int) -> Step:
    engine = kvext.Engine(model)
    buffer = engine.create_event_buffer(n_rows)
    requests = [engine.create_request() for _ in range(n_rows)]
    for index, request in enumerate(requests):
        request.begin_turn([index] * 4, kvext.TurnOptions(request))
    return lambda: (engine.run(buffer), requests)  # A request ends when it is dropped.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top", type=int, default=0, help="also list that many functions")
    options = parser.parse_args()
    model = kvext.Model(random_models.write("step-counts", TINY | {"eos_token_id": []}), "cpu")
    found = {
        "a generator, 1 greedy row": Counts(generator_step(model, 1, samples=False)),
        "a generator, 16 sampled rows": Counts(generator_step(model, 16, samples=True)),
        "an engine, 32 greedy rows": Counts(engine_step(model, 32)),
    }

    def a_step(*totals: int) -> list[str]:
        return [f"{total / N_STEPS:.0f}" for total in totals]

    rows = [
        [name, *a_step(each.bytecodes.total(), each.calls.total(), each.c_calls.total())]
        for name, each in found.items()
    ]
    print_table(["a step of", "bytecodes", "Python calls", "built-in calls"], rows)
    for name, each in found.items() if options.top else ():
        top = each.bytecodes.most_common(options.top)
        print()
        print_table(
            [name, "bytecodes", "calls"],
            [[function, *a_step(count, each.calls[function])] for function, count in top],
        )


if __name__ == "__main__":
    main()
