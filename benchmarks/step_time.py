"""The processor time of a decode step on a model so small that nearly all of it is Python's."""

import argparse
from functools import partial

from benchmarks.harness import earlier
from benchmarks.harness.measure import medians, print_table
from tests import random_models

TINY = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
}
# Each is a method of the `Work` in step_work.py, and a number of rows.
CALLS = [("generator", 1), ("generate_many", 32), ("engine", 1), ("engine", 32)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="CHECKOUT", help="a commit, or a built checkout")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    roots = {"this checkout": earlier.HERE}
    if options.beside:
        roots[options.beside] = earlier.built(options.beside)
    folder = random_models.write("step-time", TINY)
    workers = {name: earlier.Worker(root, "step_work.py", folder) for name, root in roots.items()}
    rows = []
    for method, n_rows in CALLS:
        contenders = {name: partial(worker, method, n_rows) for name, worker in workers.items()}
        times = medians(contenders, options.rounds).values()
        rows.append([method, str(n_rows), *(f"{time * 1e6:.0f}" for time in times)])
    print_table(["front end", "rows", *(f"{name}, µs" for name in workers)], rows)


if __name__ == "__main__":
    main()
