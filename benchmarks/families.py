"""Windowed and recurrent models beside llama.cpp and transformers, and a layer of experts beside
the memory limit. The models have real shapes and random weights."""

import argparse
import copy
import ctypes
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.harness.measure import ReadBandwidth, hardware, medians, print_table, seconds
from benchmarks.harness.workload import prose
from benchmarks.peers import engines, to_gguf
from benchmarks.peers.engines import Recipe, Tokens
from kvext.ops.cpu import CpuBackend
from kvext.ops.quantized import MXFP4, QuantizedWeight, mxfp4_groups
from tests import peer, random_models

SHAPES = {
    "gemma-3-270m": {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 640}
    | {"intermediate_size": 2048, "num_hidden_layers": 18, "sliding_window": 512}
    | {"num_attention_heads": 4, "num_key_value_heads": 1},
    "lfm2-350m": {"model_type": "lfm2", "hidden_size": 1024, "intermediate_size": 6656}
    | {"num_hidden_layers": 16, "num_attention_heads": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "qwen3.5-0.8b": {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584}
    | {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
    | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
}
CONTEXT, TURN, REPLY = 600, 32, 8
PRECISIONS = {"default": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def folder_of(name: str) -> Path:
    if not ((folder := random_models.FOLDER / name) / "model.safetensors").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**SHAPES[name])
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


class Transformers:
    """It cannot cut a recurrent state back, so like llama.cpp it goes back to a copy."""

    def __init__(self, folder: Path) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._cache = transformers.DynamicCache(config=self._model.config)

    @torch.inference_mode()
    def append(self, tokens: Tokens) -> None:
        ids = torch.from_numpy(tokens).long()[None]
        self._logits = self._model(ids, cache=self._cache, logits_to_keep=1).logits[0, -1].numpy()

    def logits(self) -> Any:
        return self._logits

    def mark(self) -> None:
        self._copy = copy.deepcopy(self._cache)

    def undo(self) -> None:
        self._cache = self._copy


class LlamaCpp(engines.LlamaCpp):
    def mark(self) -> None:
        import llama_cpp

        size = llama_cpp.llama_state_seq_get_size(self._llama.ctx, 0)
        self._copy, self._length = (ctypes.c_uint8 * size)(), self._llama.n_tokens
        llama_cpp.llama_state_seq_get_data(self._llama.ctx, self._copy, size, 0)

    def undo(self) -> None:
        import llama_cpp

        llama_cpp.llama_state_seq_set_data(self._llama.ctx, self._copy, len(self._copy), 0)
        self.rewind(self._length)


class Kvext(engines.Genai):
    def mark(self) -> None:
        self._length = self.generator.token_count()

    def undo(self) -> None:
        self.rewind(self._length)


def contenders(name: str, precision: str, threads: int) -> dict[str, Any]:
    folder, theirs = folder_of(name), PRECISIONS[precision]
    file = to_gguf.files(folder, peer.EXPORTS / f"{name}-gguf")[theirs]
    ours = engines.load(Recipe("kvext", precision, folder), threads)
    found = {"kvext": Kvext(ours.library, ours.model)}
    found["kvext"].start(2 * CONTEXT)
    for flash in False, True:
        found[f"llama.cpp {flash}"] = LlamaCpp(Recipe("", "", file, flash), threads, 2 * CONTEXT)
    return found | ({"transformers": Transformers(folder)} if precision == "default" else {})


def compare(name: str, precision: str, options: argparse.Namespace) -> list[str]:
    """All are given the same replies, so that their last logits can be compared."""
    text, racing = prose(CONTEXT + TURN + REPLY), contenders(name, precision, options.threads)
    decodes: dict[str, list[float]] = {key: [] for key in racing}
    logits = {}

    def undone_turn(key: str) -> None:
        engine = racing[key]
        engine.mark()
        engine.append(text[CONTEXT:-REPLY])
        decodes[key] += [seconds(partial(engine.append, token)) for token in text[-REPLY:, None]]
        logits[key] = torch.tensor(engine.logits()).double().log_softmax(0)
        engine.undo()

    for engine in racing.values():
        engine.append(text[:CONTEXT])
    turns = medians(
        {key: partial(seconds, partial(undone_turn, key)) for key in racing}, options.rounds
    )
    row = [name, precision]
    for times in {key: np.median(own) for key, own in decodes.items()}, turns:
        rivals = [min(times["llama.cpp False"], times["llama.cpp True"]), times.get("transformers")]
        row += [
            f"{times['kvext'] * 1e3:.1f}",
            *(f"{t / times['kvext']:.2f}" if t else "" for t in rivals),
        ]
    if (exact := logits.get("transformers")) is None:
        return [*row, ""]
    ours, theirs = (
        (exact.exp() * (exact - logits[key])).sum() for key in ("kvext", "llama.cpp False")
    )
    return [*row, f"{ours:.0e}, {theirs:.0e}"]


def experts(kind: str, options: argparse.Namespace, bandwidth: ReadBandwidth) -> list[str]:
    """One token through a layer of Qwen3-30B-A3B's, which takes 8 of 128 experts."""
    n_experts, n_chosen, hidden, size = 128, 8, 2048, 768
    backend = CpuBackend(torch.float16, options.threads, kind if kind.startswith("int") else None)

    def matrix(n_outputs: int, n_inputs: int) -> Any:
        if kind != "MXFP4":
            weight = torch.randn(n_outputs, n_inputs).div_(n_inputs**0.5).bfloat16()
            return backend.matrix(weight.repeat(n_experts, 1), None)
        floats = torch.randint(16, (n_outputs, n_inputs // 32, 32), dtype=torch.uint8)
        stored = floats, torch.full(floats.shape[:2], 120)
        return backend.matrix(
            [QuantizedWeight(MXFP4, n_inputs, stored, mxfp4_groups)] * n_experts, None
        )

    up, down, recorder = matrix(2 * size, hidden), matrix(hidden, size), backend.recorder()
    x, scores, weights = torch.randn(1, hidden), torch.empty(1, n_experts), torch.empty(1, n_chosen)
    chosen = torch.empty(1, n_chosen, dtype=torch.int32)
    gates, activated, results = (torch.empty(n_chosen, n) for n in (2 * size, size, hidden))
    recorder.route(chosen, weights, scores, "softmax", 0)
    backend.multiply_experts(recorder, gates, x, up, chosen, n_experts)
    recorder.activate(activated, gates, "gated_silu", 0, None)
    backend.multiply_experts(recorder, results, activated, down, chosen, n_experts)
    recorder.mix(out := torch.empty(1, hidden), results[None], weights)

    def rate() -> float:
        total = 0.0
        for turn in torch.randperm(n_experts).view(-1, n_chosen):  # so that no cache holds any
            scores.zero_()[0, turn] = 1
            total += seconds(partial(backend.replay, recorder))
        assert out.isfinite().all()
        return backend.weight_bytes / total

    found = medians({"ours": rate, "limit": bandwidth}, 3 * options.rounds)
    return [kind, f"{found['ours'] / 1e9:.1f}", f"{found['ours'] / found['limit']:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(hardware())
    bandwidth, kinds = ReadBandwidth(), ("bfloat16", "int8", "int4", "MXFP4")
    print_table(
        ["experts", "GB/s", "of the limit"], [experts(k, options, bandwidth) for k in kinds]
    )
    rows = [
        compare(name, precision, options) for name in options.models for precision in PRECISIONS
    ]
    ratios = ["÷ llama.cpp", "÷ transformers"]
    header = [
        "shape",
        "weights",
        "ms a token",
        *ratios,
        "ms a turn",
        *ratios,
        "KL: kvext, llama.cpp",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
