"""Continuous batching beside a loop and padded batches, on prompts whose outputs differ in length.

Every contender is greedy and makes the same number of tokens for each prompt, so the lengths come
from a table and not from end-of-sequence.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines
from benchmarks.peers.engines import Genai, Recipe, peak_resident_bytes
from tests import peer


class Request(NamedTuple):
    tokens: list[int]
    max_new_tokens: int


LONGEST = 128 + 256
Outputs = list[list[int]]
Batch = Callable[[list[Request], int], Outputs]  # takes that many steps with all of the requests


def requests(count: int) -> Iterator[Request]:
    """The same 64 pairs of lengths over and over, each time with other text."""
    text, random = prose(8192), np.random.default_rng(0)
    lengths = random.integers([16, 32], [129, 257], (64, 2)).tolist()
    for index in range(count):
        n_prompt, n_new = lengths[index % 64]
        yield Request(text[11 * index % 8000 :][:n_prompt].tolist(), n_new)


def continuous(model: kvext.Model, work: Iterator[Request] | list[Request]) -> Iterator[list[int]]:
    prompts = ({"prompt": r.tokens, "max_new_tokens": r.max_new_tokens} for r in work)
    results = model.generate_many(prompts, do_sample=False, min_length=LONGEST)
    return (result.tokens for result in results)


def left_padded(group: list[Request], pad: int) -> np.ndarray:
    width = max(len(request.tokens) for request in group)
    return np.array([[pad] * (width - len(r.tokens)) + r.tokens for r in group], np.int32)


def genai_batch(engine: Genai, pad: int, group: list[Request], n_steps: int) -> Outputs:
    prompts = left_padded([r._replace(tokens=r.tokens[::-1]) for r in group], pad)[:, ::-1].copy()
    engine.start(prompts.shape[1] + n_steps, batch_size=len(group))  # it must pad on the right
    engine.append(prompts)
    for _ in range(n_steps):
        engine.step()
    return [engine.generator.get_sequence(row)[-n_steps:].tolist() for row in range(len(group))]


def transformers_batch(model: torch.nn.Module, group: list[Request], n_steps: int) -> Outputs:
    prompts = torch.from_numpy(left_padded(group, -1)).long()
    limits = {"min_new_tokens": n_steps, "max_new_tokens": n_steps, "do_sample": False}
    tokens = model.generate(prompts.clamp(min=0), attention_mask=prompts >= 0, **limits)
    return tokens[:, -n_steps:].tolist()


def padded(batch: Batch, size: int, work: list[Request]) -> Outputs:
    outputs = []
    for start in range(0, len(work), size):
        group = work[start : start + size]
        rows = batch(group, max(request.max_new_tokens for request in group))
        outputs += [row[: r.max_new_tokens] for row, r in zip(rows, group, strict=True)]
    return outputs


def alone(count: int, threads: int) -> tuple[float, float]:
    """In a new process: tokens a second, and peak megabytes."""
    torch.set_num_threads(threads)
    model, sizes = kvext.Model(peer.hub_folder(SMOL_135M), "cpu"), []
    time = seconds(lambda: sizes.extend(map(len, continuous(model, requests(count)))))
    return sum(sizes) / time, peak_resident_bytes() / 1e6


def race(threads: int, sizes: list[int], rounds: int) -> None:
    folder, work = peer.hub_folder(SMOL_135M), list(requests(64))
    ours = engines.load(Recipe("kvext", "default", folder), threads)
    theirs = engines.load(Recipe("onnxruntime-genai", "fp32", peer.exported(SMOL_135M)), threads)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    pad = kvext.Tokenizer(ours.model).pad_token_id
    contenders = {
        ("kvext, continuous", 32): lambda work: list(continuous(ours.model, work)),
        ("kvext, a loop", 1): partial(padded, partial(genai_batch, ours, pad), 1),
    }
    peers = {
        "onnxruntime-genai fp32": partial(genai_batch, theirs, pad),
        "transformers": partial(transformers_batch, reference),
    }
    outputs, n_tokens = {}, sum(request.max_new_tokens for request in work)

    def speed(key: tuple[str, int]) -> float:
        return n_tokens / seconds(lambda: outputs.update({key: contenders[key](work)}))

    chosen = list(contenders)
    for name, batch in peers.items():
        most = 32 if name.startswith("onnx") else 64  # it refuses more rows
        tried = {(name, size): partial(padded, batch, size) for size in sizes if size <= most}
        contenders |= tried
        chosen.append(max(tried, key=speed) if len(tried) > 1 else next(iter(tried)))
    speeds = medians({key: partial(speed, key) for key in chosen}, rounds)
    rows = []
    for key, own in speeds.items():
        n_equal = sum(a == b for a, b in zip(outputs[key], outputs[chosen[-1]], strict=True))
        rows.append([*map(str, key), f"{own:.0f}", f"{speeds[chosen[0]] / own:.2f}", str(n_equal)])
    print_table(["engine", "rows", "tokens/s", "ratio", "outputs equal to transformers'"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--only", choices=["race", "scale"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    if options.only != "scale":
        race(options.threads, options.batch_sizes, options.rounds)
    if options.only != "race":
        rows = []
        for count in 64, 640:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                figures = pool.apply(alone, [count, options.threads])
            rows.append([f"{figure:.0f}" for figure in (count, *figures)])
        print_table(["prompts", "tokens/s", "peak MB"], rows)


if __name__ == "__main__":
    main()
