"""Forks, best of 8, scoring, loading a state and speculation, on SmolLM2-135M."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines
from benchmarks.peers.engines import Genai, Recipe, Tokens
from tests import peer

PROMPT_LENGTH, N_SAMPLES, N_NEW = 1000, 8, 64
SAMPLED = {"do_sample": True, "top_k": 50, "random_seed": 0}
Line = list[str]  # the work, ours, what it is set beside, that one's figure, the ratio, accuracy


def line(work: str, times: dict[str, float], beside: str, accuracy: str) -> Line:
    ours, theirs = times["kvext"], times[beside]
    return [work, f"{ours:.3g} s", beside, f"{theirs:.3g} s", f"{theirs / ours:.2f}", accuracy]


def forks(ours: Genai, prompt: Tokens) -> Line:
    ours.start(len(prompt) + N_NEW, **SAMPLED)
    ours.append(prompt)
    alone = ours.model.cache_stats().used_bytes
    children = [ours.generator.fork() for _ in range(N_SAMPLES)]
    for child in children * 4:
        child.generate_next_token()
    used = ours.model.cache_stats().used_bytes
    sizes = f"{used / 1e6:.1f} MB", "one row", f"{alone / 1e6:.1f} MB", f"{used / alone:.2f}"
    return ["K/V of 8 forks, 4 tokens each", *sizes, ""]


def best_of_n(ours: Genai, theirs: Genai, prompt: Tokens, rounds: int) -> list[Line]:
    def together(engine: Genai, tokens: Tokens, **options: int) -> None:
        engine.start(len(prompt) + N_NEW, **SAMPLED, **options)
        engine.append(tokens)
        for _ in range(N_NEW):
            engine.step()
        assert len(engine.generator.get_sequence(N_SAMPLES - 1)) == len(prompt) + N_NEW

    def rewinding() -> None:
        theirs.start(len(prompt) + N_NEW + 1, **SAMPLED)
        theirs.append(prompt)
        for sample in range(N_SAMPLES):
            if sample:
                theirs.rewind(len(prompt) - 1)
                theirs.append(prompt[-1:])
            for _ in range(N_NEW):
                theirs.step()

    copies = np.tile(prompt, (N_SAMPLES, 1))
    works = {
        "kvext": partial(together, ours, prompt, num_return_sequences=N_SAMPLES),
        "its batch": partial(together, theirs, copies, batch_size=N_SAMPLES),
        "its rewind loop": rewinding,
    }
    times = medians({name: partial(seconds, work) for name, work in works.items()}, rounds)
    return [line("best of 8, with the prefill", times, name, "") for name in list(times)[1:]]


def scoring(ours: Genai, theirs: Genai, text: Tokens, rounds: int) -> list[Line]:
    prompt, choices = text[:PROMPT_LENGTH], text[PROMPT_LENGTH:][:40].reshape(4, 10)
    for engine in ours, theirs:
        engine.start(len(text))
        engine.append(prompt)
    first = theirs.logits().copy()

    def by_token(choice: Tokens) -> list[Any]:
        logits = []
        for token in choice[:-1, None]:
            theirs.append(token)
            logits.append(theirs.logits().copy())
        return logits

    def at_once(choice: Tokens) -> list[Any]:
        theirs.append(choice[:-1])
        return list(theirs.generator.get_output("logits")[0])

    def their_score(way: Any, choice: Tokens) -> Any:
        logits = torch.from_numpy(np.array([first, *way(choice)]))
        theirs.rewind(len(prompt))
        return logits.log_softmax(1)[range(len(choice)), choice].numpy()

    ways = {
        "kvext": ours.generator.score,
        "its get_logits loop": partial(their_score, by_token),
        "its get_output": partial(their_score, at_once),
    }
    scores = {name: np.array([way(choice) for choice in choices]) for name, way in ways.items()}
    times = medians(
        {name: partial(seconds, lambda w=way: list(map(w, choices))) for name, way in ways.items()},
        rounds,
    )
    errors = {name: np.abs(scores[name] - scores["kvext"]).max() for name in list(ways)[1:]}
    return [
        line("score 4 choices of 10 tokens", times, name, f"within {error:.0e}")
        for name, error in errors.items()
    ]


def loading(ours: Genai, prompt: Tokens, rounds: int) -> Line:
    logits = {}

    def prefill() -> float:
        ours.start(len(prompt) + 1)
        return seconds(partial(ours.append, prompt))

    def load() -> None:
        logits["loaded"] = kvext.Generator.load(ours.model, path).get_logits()[0, 0]

    with tempfile.TemporaryDirectory() as folder:
        prefill()
        ours.generator.save(path := Path(folder, "state"))
        times = medians({"kvext": partial(seconds, load), "our prefill": prefill}, rounds)
    accuracy = f"within {np.abs(logits['loaded'] - ours.logits()).max():g}"
    return line(f"load a state of {len(prompt)} tokens", times, "our prefill", accuracy)


def speculation(model: kvext.Model, work: str, prompt: Tokens, rounds: int) -> Line:
    texts, starts = {}, {}
    for name, size in {"kvext": 3, "our plain decode": 0}.items():
        params = kvext.GeneratorParams(model)
        params.set_search_options(do_sample=False, min_length=len(prompt) + 4 * N_NEW)
        params.set_speculative_options(ngram_size=size)
        starts[name] = kvext.Generator(model, params)
        starts[name].append_tokens(prompt)

    def decode(name: str) -> float:
        generator = starts[name].fork()
        time = sum(seconds(generator.generate_next_token) for _ in range(2 * N_NEW))
        texts[name] = generator.get_sequence(0).tolist()
        return time

    times = medians({name: partial(decode, name) for name in starts}, rounds)
    accuracy = "same tokens" if texts["kvext"] == texts["our plain decode"] else "OTHER TOKENS"
    return line(f"n-gram speculation, {work}", times, "our plain decode", accuracy)


def speculation_prompts(tokenizer: kvext.Tokenizer, text: Tokens) -> dict[str, Tokens]:
    def chat(request: str, opening: str = "") -> Tokens:
        turn = tokenizer.apply_chat_template([{"role": "user", "content": request}])
        return tokenizer.encode(turn + opening)

    passage = tokenizer.decode(text[: PROMPT_LENGTH - 60])
    return {
        "copying": chat(f"Repeat this text exactly.\n\n{passage}", tokenizer.decode(text[:16])),
        "free prose": chat(
            f"{passage}\n\nNow forget that, and tell a story about a lighthouse.",
            "On a rock far out at sea,",
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="short works get three times as many")
    options = parser.parse_args()
    threads, rounds, text = options.threads, options.rounds, prose(4096)
    ours = engines.load(Recipe("kvext", "default", peer.hub_folder(SMOL_135M)), threads)
    theirs = engines.load(Recipe("onnxruntime-genai", "fp32", peer.exported(SMOL_135M)), threads)
    lines = [
        forks(ours, text[:PROMPT_LENGTH]),
        *best_of_n(ours, theirs, text[:PROMPT_LENGTH], rounds),
        *scoring(ours, theirs, text, 3 * rounds),
        loading(ours, text, rounds),
    ]
    for work, prompt in speculation_prompts(kvext.Tokenizer(ours.model), text).items():
        lines.append(speculation(ours.model, work, prompt, 3 * rounds))
    print(f'{hardware()}; "its" is onnxruntime-genai fp32')
    print_table(["work", "kvext", "beside", "", "ratio", "accuracy"], lines)


if __name__ == "__main__":
    main()
