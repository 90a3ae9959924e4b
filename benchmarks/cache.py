"""Shared pages beside unshared ones, int8 K/V beside llama.cpp's, and the memory of saving."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

import kvext
from benchmarks.generation import decode_speed, divergences
from benchmarks.harness.measure import arithmetic_rate, hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines, to_gguf
from benchmarks.peers.engines import Genai, Recipe, Tokens
from tests import peer

N_ROWS, LONG, LONGEST = 16, 4096, 8192 - 32
STEPS = 8
# A token's operations in SmolLM2-135M: for its weights, and for each key that it attends to.
WEIGHT_OPERATIONS, KEY_OPERATIONS = 2 * 134.5e6, 4 * 30 * 9 * 64


def sampling_rows(folder: Path, prompt: Tokens, n_steps: int, shares_pages: bool) -> Genai:
    """Return `N_ROWS` rows that sample after one prompt, with one copy of its K/V or one each."""
    engine = Genai(kvext, kvext.Model(folder, "cpu", prefix_cache=False, max_cache_bytes=4 << 30))
    length = len(prompt) + n_steps + 2
    sampling = {"do_sample": True, "top_k": 50, "random_seed": 0}
    if shares_pages:
        engine.start(length, num_return_sequences=N_ROWS, **sampling)
        engine.append(prompt)
    else:
        engine.start(length, batch_size=N_ROWS, **sampling)
        prompts = np.tile(prompt, (N_ROWS, 1))
        prompts[:, 0] = range(N_ROWS)  # Rows that differ in their first token can share nothing.
        engine.append(prompts)
    for _ in range(2):  # The first step needs no pass, and the second records one.
        engine.step()
    return engine


def step_seconds(engine: Genai) -> float:
    return sum(seconds(engine.step) for _ in range(STEPS)) / STEPS


def shared(folder: Path, options: argparse.Namespace) -> None:
    rows = []
    for context in options.contexts:
        start = partial(sampling_rows, folder, prose(context), STEPS * options.rounds)
        pair = start(shares_pages=True), start(shares_pages=False)
        sizes = [f"{engine.model.cache_stats().used_bytes / 1e6:.0f}" for engine in pair]
        races = {engine: partial(step_seconds, engine) for engine in pair}
        found = medians(races | {"limit": arithmetic_rate}, options.rounds)
        with_sharing, without, limit = found.values()
        operations = N_ROWS * (WEIGHT_OPERATIONS + context * KEY_OPERATIONS)
        share = f"{operations / with_sharing / limit:.0%} of {limit / 1e9:.0f}"
        times = f"{with_sharing * 1e3:.0f}", f"{without * 1e3:.0f}", f"{without / with_sharing:.2f}"
        rows.append([str(context), *times, *sizes, share])
    header = ["context", "shared, ms", "unshared, ms", "ratio", "shared, MB", "unshared, MB"]
    print_table([*header, "share of GFLOP/s"], rows)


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
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 1024, LONG])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    for name in options.parts:
        parts[name](peer.hub_folder(SMOL_135M), options)


if __name__ == "__main__":
    main()
