"""A joint step of 16 forks beside a step of 16 rows, and beside a call for each fork."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from tests import peer

N_ROWS = 16
ROWS = f"a step of {N_ROWS} rows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=16, help="in each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = kvext.Model(peer.hub_folder(SMOL_135M), device="cpu")

    def started(n_rows: int) -> kvext.Generator:
        params = kvext.GeneratorParams(model)
        params.set_search_options(do_sample=True, top_k=50, random_seed=0)
        params.set_search_options(num_return_sequences=n_rows, min_length=model.context_length)
        generator = kvext.Generator(model, params)
        generator.append_tokens(prose(options.context))
        return generator

    one_row = started(1)
    many_rows = started(N_ROWS)

    def per_step(step: Callable[[], object]) -> float:
        step()  # This samples from the prompt's logits.
        step()  # This copies the shared last page.
        return sum(seconds(step) for _ in range(options.steps)) / int(options.steps)

    def forks() -> list[kvext.Generator]:
        return [one_row.fork() for _ in range(N_ROWS)]

    def one_by_one(generators: list[kvext.Generator]) -> None:
        for generator in generators:
            generator.generate_next_token()

    contenders = {
        ROWS: lambda: per_step(many_rows.fork().generate_next_token),
        f"a joint step of {N_ROWS} forks": lambda: per_step(
            partial(model.generate_next_tokens, forks())
        ),
        f"a call for each of {N_ROWS} forks": lambda: per_step(partial(one_by_one, forks())),
    }
    times = medians(contenders, options.rounds)
    print(f"{hardware()}; SmolLM2-135M at a context of {options.context}")
    print_table(
        ["work", "ms", "ratio"],
        [[name, f"{time * 1e3:.1f}", f"{time / times[ROWS]:.2f}"] for name, time in times.items()],
    )


if __name__ == "__main__":
    main()
