"""A tree of 16 nodes beside a chain of 16, on SmolLM2-135M."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table
from benchmarks.harness.workload import SMOL_135M, prose
from tests import peer

N_NODES = 16
CHAIN = list(range(-1, N_NODES - 1))
BINARY_TREE = [node // 2 - 1 for node in range(N_NODES)]
BRANCH = [1, 5, 13]  # the tree's last branch, all of whose nodes have to move


def compare(
    model: kvext.Model, text: list[int], rounds: int, clock: Callable[[], float]
) -> list[list[str]]:
    """Return a line of the table for each work. The text's last 16 tokens are the nodes."""
    prompt, nodes = text[:-N_NODES], text[-N_NODES:]
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(prompt)
    n_computed = {}

    def timed(name: str, prepare: Callable[[], object], work: Callable[[], object]) -> float:
        generator.rewind_to(len(prompt))
        generator.get_logits()
        prepare()
        before = model.cache_stats().computed_tokens
        start = clock()
        work()
        elapsed = clock() - start
        n_computed[name] = model.cache_stats().computed_tokens - before
        return elapsed

    chain = partial(generator.get_tree_logits, nodes, CHAIN)
    tree = partial(generator.get_tree_logits, nodes, BINARY_TREE)
    gather = partial(generator.append_tokens, [nodes[node] for node in BRANCH])
    works = {
        "a chain of 16": (chain, chain),  # Each runs once untimed, which also records its step.
        "a tree of 16 nodes": (tree, tree),
        "an append of 3 along that tree": (tree, gather),
    }
    times = medians({name: partial(timed, name, *work) for name, work in works.items()}, rounds)
    return [
        [name, f"{1000 * own:.3g} ms", f"{own / times['a chain of 16']:.2f}", str(n_computed[name])]
        for name, own in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = kvext.Model(peer.hub_folder(SMOL_135M), options.device)
    # Equal siblings would be computed once, so the nodes are all different.
    text = [*prose(options.context).tolist(), *range(1000, 1000 + N_NODES)]
    clock = time.process_time if options.processor_time else time.perf_counter
    lines = compare(model, text, options.rounds, clock)
    print(f"{hardware(options.device)}; a context of {options.context}")
    print_table(["work", "time", "ratio to the chain", "tokens computed"], lines)


if __name__ == "__main__":
    main()
