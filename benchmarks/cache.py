"""Shared pages beside an earlier commit, int8 K/V beside llama.cpp's, and the memory of saving."""

import argparse
import itertools
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

import kvext
from benchmarks.generation import decode_speed, divergences
from benchmarks.harness import earlier
from benchmarks.harness.measure import arithmetic_rate, hardware, medians, print_table
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines, to_gguf
from benchmarks.peers.engines import Genai, Recipe
from tests import peer

N_ROWS, LONG, LONGEST = 16, 4096, 8192 - 32
QUESTION_TOKENS = 10
# A token's operations in SmolLM2-135M: for its weights, and for each key that it attends to.
WEIGHT_OPERATIONS, KEY_OPERATIONS = 2 * 134.5e6, 4 * 30 * 9 * 64


def shared(folder: Path, options: argparse.Namespace) -> None:
    file, text = Path(earlier.__file__).with_name("shared_work.py"), prose(2 * LONG).tolist()
    roots = {"now": earlier.HERE, "then": earlier.built(options.beside)}
    workers = {n: earlier.Worker(root, file, folder, options.threads) for n, root in roots.items()}
    document = text[:LONG]
    samples = {"do_sample": True, "top_k": 50, "random_seed": 0, "num_return_sequences": N_ROWS}

    def questions(turn: int) -> tuple:
        """New ones each time, so that only the document is cached."""
        starts = (LONG + (turn * N_ROWS + row) * QUESTION_TOKENS for row in range(N_ROWS))
        return "questions", [document + text[at : at + QUESTION_TOKENS] for at in starts], 16

    # Each work's call, then its tokens and their context.
    works = {
        "a step of one row at 4096": (lambda _: ("step", document, {"do_sample": False}), 1, LONG),
        "a step of 16 samples at 4096": (lambda _: ("step", document, samples), N_ROWS, LONG),
        "a step of 16 beams at 4096": (lambda _: ("step", document, {"num_beams": 16}), 16, LONG),
        "16 questions": (questions, N_ROWS * (QUESTION_TOKENS + 15), LONG),
        "a step of 16 samples at 128": (lambda _: ("step", text[:128], samples), N_ROWS, 128),
    }
    rows, results, turns = [], {}, {name: itertools.count() for name in workers}

    def run(name: str, call: Callable[[int], tuple]) -> float:
        time, results[name] = workers[name](*call(next(turns[name]) % 24))
        return time

    for work, (call, n_tokens, context) in works.items():
        races = {name: partial(run, name, call) for name in workers}
        found = medians(races | {"limit": arithmetic_rate}, options.rounds)
        now, then = found["now"], found["then"]
        share = n_tokens * (WEIGHT_OPERATIONS + context * KEY_OPERATIONS) / now / found["limit"]
        n_equal = sum(a == b for a, b in zip(*results.values(), strict=True))
        times = f"{now * 1e3:.0f}", f"{then * 1e3:.0f}", f"{then / now:.2f}"
        rows.append([work, *times, f"{share:.0%} of {found['limit'] / 1e9:.0f}", f"{n_equal}"])
    print_table(["work", "ms", options.beside, "ratio", "share of GFLOP/s", "equal rows"], rows)


def int8(folder: Path, options: argparse.Namespace) -> None:
    text, files = (
        prose(LONGEST),
        to_gguf.files(folder, peer.EXPORTS / f"{SMOL_135M.replace('/', '--')}-gguf"),
    )

    def recipes(ours: str, theirs: str) -> list[Recipe]:
        found = [Recipe("kvext", ours, folder, cache=kind) for kind in ("", "int8")]
        return found + [Recipe("llama.cpp", theirs, files[theirs], True, k) for k in ("", "q8_0")]

    def started(recipe: Recipe, length: int) -> engines.Engine:
        engine = engines.load(recipe, options.threads, LONGEST + 32)
        engine.start(LONGEST + 32)
        engine.append(text[:length])
        return engine

    reference = Recipe("onnxruntime-genai", "fp32", peer.exported(SMOL_135M))
    exact = {recipe: started(recipe, 1024) for recipe in (reference, *recipes("default", "F16"))}
    kl = divergences(exact, text, 1024)
    quick = {recipe: started(recipe, LONGEST) for recipe in recipes("int4", "Q4_0")}
    speeds = medians({r: partial(decode_speed, e, text) for r, e in quick.items()}, options.rounds)
    rows = [
        [fast.name, f"{speeds[fast]:.1f}", f"{kl[whole.name]:.1e}"]
        for fast, whole in zip(quick, list(exact)[1:], strict=True)
    ]
    print_table(["engine", f"tokens/s at {LONGEST}", "KL, with 16-bit weights"], rows)


def peaks(folder: Path) -> list[list[str]]:
    """For a new process: how far its resident memory rises in each call."""
    ours = Genai(kvext, kvext.Model(folder, "cpu", prefix_cache=False))
    ours.start(LONG + 1)
    ours.append(prose(LONG)[:-512])
    ours.append(prose(LONG)[-512:])
    kv_bytes, kept = ours.model.cache_stats().used_bytes, []

    def row(name: str, size: int, work: Callable[[], object]) -> list[str]:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = psutil.Process().memory_info().rss
        kept.append(work())
        rise = engines.peak_resident_bytes() - before
        return [name, f"{size / 1e6:.0f}", f"{rise / 1e6:.0f}"]

    with tempfile.TemporaryDirectory() as place:
        path, n_logits = Path(place, "state"), 512 * ours.model.vocab_size * 4
        return [
            row("save", kv_bytes, partial(ours.generator.save, path)),
            row("load", kv_bytes, partial(kvext.Generator.load, ours.model, path)),
            row("get_output", n_logits, partial(ours.generator.get_output, "logits")),
        ]


def memory(folder: Path, options: argparse.Namespace) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print_table(["call", "its data, MB", "rise of the peak, MB"], pool.apply(peaks, [folder]))


def main() -> None:
    parts = {part.__name__: part for part in (shared, int8, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--beside", default=earlier.FIRST_RELEASE, metavar="COMMIT")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    for name in options.parts:
        parts[name](peer.hub_folder(SMOL_135M), options)


if __name__ == "__main__":
    main()
