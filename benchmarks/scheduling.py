"""The Engine, grammars, scoring and adapters, each beside its yardstick."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import transformers

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import SMOL_135M, prose
from tests import peer

N_NEW = 48
SCHEMA = {
    "type": "object",
    "properties": {"facts": {"type": "array", "items": {"type": "string"}, "minItems": 40}},
    "required": ["facts"],
    "additionalProperties": False,
}


def engine_run(og: Any, model: Any, prompts: list[np.ndarray]) -> list[list[int]]:
    engine = og.Engine(model)
    buffer, requests = engine.create_event_buffer(64), [engine.create_request() for _ in prompts]
    found: dict[int, list[int]] = {id(request): [] for request in requests}
    for request, prompt in zip(requests, prompts, strict=True):
        options = og.TurnOptions(request)
        options.set_max_generated_tokens(N_NEW)
        options.set_min_generated_tokens(N_NEW)
        request.begin_turn(prompt, options)
    while engine.has_pending_requests():
        for event in engine.run(buffer):
            found[id(event.request)].append(event.token)
            if event.finish_reason != og.FinishReason.NONE:
                event.request.close()  # onnxruntime-genai admits no other until then
    return list(found.values())


def many(model: kvext.Model, prompts: list[np.ndarray], **options: Any) -> list[list[int]]:
    return [r.tokens for r in model.generate_many(prompts, N_NEW, min_length=999, **options)]


@torch.inference_mode()
def padded_scores(model: Any, pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """In left-padded batches of 32, with the head run only where it is needed."""
    found = []
    for first in range(0, len(pairs), 32):
        group = pairs[first : first + 32]
        rows = [torch.from_numpy(np.concatenate(pair)).long() for pair in group]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
        mask, n_kept = ids >= 0, 1 + max(len(tokens) for _, tokens in group)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(
            ids.clamp(min=0), mask, positions, use_cache=False, logits_to_keep=n_kept
        ).logits
        scores = logits[:, :-1].log_softmax(2).gather(2, ids[:, 1 - n_kept :, None])[..., 0]
        found += [
            row[-len(tokens) :].numpy() for row, (_, tokens) in zip(scores, group, strict=True)
        ]
    return found


def race(
    works: Mapping[str, Callable[[], Any]], rounds: int
) -> tuple[dict[str, float], dict[str, Any]]:
    outputs: dict[str, Any] = {}

    def timed(name: str) -> float:
        return seconds(lambda: outputs.update({name: works[name]()}))

    return medians({name: partial(timed, name) for name in works}, rounds), outputs


def row(work: str, ours: float, beside: str, theirs: float, accuracy: str = "") -> list[str]:
    return [work, f"{ours:.2f}", f"{beside}: {theirs:.2f}", f"{theirs / ours:.2f}", accuracy]


def batches(model: kvext.Model, prompts: list[np.ndarray], rounds: int) -> list[list[str]]:
    theirs = peer.load(peer.exported(SMOL_135M), 2)
    works = {
        "many": partial(many, model, prompts),
        "engine": partial(engine_run, kvext, model, prompts),
        "guided": partial(many, model, prompts, guidance=("json_schema", SCHEMA)),
        "peer": partial(engine_run, peer.module(), theirs, prompts),
    }
    times, outputs = race(works, rounds)
    assert all(len(tokens) == N_NEW for own in outputs.values() for tokens in own)

    def agreement(other: str) -> str:
        return f"{sum(map(list.__eq__, outputs['engine'], outputs[other]))} of 32 outputs equal"

    return [
        row("Engine", times["engine"], "generate_many", times["many"], agreement("many")),
        row("Engine", times["engine"], "the peer's Engine", times["peer"], agreement("peer")),
        row("a schema on every prompt", times["guided"], "no grammar", times["many"]),
    ]


def scoring(
    model: kvext.Model, reference: Any, contexts: list[np.ndarray], rounds: int
) -> list[str]:
    text = prose(4096)
    pairs = [(c, text[31 * i + 7 * j :][: 4 + j]) for i, c in enumerate(contexts) for j in range(4)]
    works = {
        "ours": lambda: list(model.score_many(pairs)),
        "peer": partial(padded_scores, reference, pairs),
    }
    times, outputs = race(works, rounds)
    error = np.abs(np.concatenate(outputs["ours"]) - np.concatenate(outputs["peer"])).max()
    return row("score_many", times["ours"], "transformers", times["peer"], f"within {error:.0e}")


def adapted(model: kvext.Model, reference: Any, prompt: np.ndarray) -> list[str]:
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
    tuned, adapters = peft.get_peft_model(copy.deepcopy(reference), config), kvext.Adapters(model)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    with tempfile.TemporaryDirectory() as folder:
        tuned.save_pretrained(folder, save_embedding_layers=False)
        adapters.load(folder, "a")
    params = kvext.GeneratorParams(model)
    params.set_search_options(min_length=8000)
    generators = {name: kvext.Generator(model, params) for name in ("a", None)}
    for name, generator in generators.items():
        generator.set_active_adapter(adapters, name)
        generator.append_tokens(prompt)
    with torch.no_grad():
        expected = tuned(torch.from_numpy(prompt).long()[None]).logits[0, -1].numpy()
    error = np.abs(generators["a"].get_logits()[0, 0] - expected).max()

    def decode(generator: kvext.Generator) -> None:
        for _ in range(32):
            generator.generate_next_token()

    times, _ = race({str(name): partial(decode, g) for name, g in generators.items()}, 9)
    return row("32 steps with LoRA", times["a"], "no adapter", times["None"], f"within {error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["batches", "scoring", "adapter"])
    options = parser.parse_args()
    torch.set_num_threads(2)
    folder, text = peer.hub_folder(SMOL_135M), prose(8192).astype(np.int32)
    model = kvext.Model(folder, "cpu", prefix_cache=False)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lengths = np.random.default_rng(0).integers(16, 65, 64)
    prompts = [text[101 * index :][:length] for index, length in enumerate(lengths)]
    parts = {
        "batches": lambda: batches(model, prompts[:32], options.rounds),
        "scoring": lambda: [scoring(model, reference, prompts, options.rounds)],
        "adapter": lambda: [adapted(model, reference, text[:128])],
    }
    rows = [each for name in parts if options.only in (None, name) for each in parts[name]()]
    print(hardware())
    print_table(["work", "kvext, s", "beside, s", "ratio of speeds", "accuracy"], rows)


if __name__ == "__main__":
    main()
