"""Files that are already quantised, on the CPU: kvext's memory and decode speed on each, beside its
own int4 and int8, and beside llama.cpp on the same GGUF file."""

import argparse
import json
import multiprocessing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import psutil
import torch

from benchmarks.generation import KL_STEPS, decode_speed, folder_of
from benchmarks.harness.measure import hardware, medians, print_table
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines, to_gguf
from benchmarks.peers.engines import Engine, Genai, Recipe, Tokens
from tests import gguf_form, peer

CONTEXT = 128
UNTIED = "shared_embeddings=false op_types_to_quantize=MatMul/Gather"
# By name: the builder's precision and options.
EXPORTS = {
    "int4": ("int4", ""),
    "k_quant": ("int4", "algo_config=k_quant"),
    "k_quant_mixed": ("int4", "algo_config=k_quant_mixed"),
    "zero-points-16": ("int4", f"is_symmetric=false block_size=16 {UNTIED}"),
    "zero-points-128": ("int4", f"is_symmetric=false block_size=128 {UNTIED}"),
    "blocks-256": ("int4", "block_size=256"),
    "qdq": ("int4", "use_qdq=true shared_embeddings=false"),
    "int8": ("int8", ""),
}
GGUF_KINDS = ["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"]


def resident_bytes(path: Path) -> int:
    """For a new process: what a second model of the file adds, once the first has paid for code."""
    held, sizes = [], []
    for _ in range(2):
        held.append(engine := engines.load(Recipe("kvext", "default", path), 2))
        engine.start(8)
        engine.append(np.arange(4, dtype=np.int32))
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def bytes_of_a_step(engine: Genai) -> int:
    decoder = engine.model.core.runtime.decoder
    weights = decoder.weights
    unread = 0 if weights.embedding is weights.head else weights.embedding.weights.nbytes
    return decoder.backend.weight_bytes - unread


def widened(path: Path) -> Path:
    """A GGUF file with the same values in float32, by the format's own package."""
    if not (target := path.with_suffix(".widened.gguf")).exists():
        reader, writer = gguf.GGUFReader(path), gguf.GGUFWriter(target, "llama")
        for name, field in reader.fields.items():
            if name.startswith(("llama.", "tokenizer.")):
                writer.add_key_value(name, field.contents(), field.types[0])
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        gguf_form.finish(writer)
    return target


def log_probabilities(engine: Engine, text: Tokens) -> torch.Tensor:
    engine.start(len(text) + 1)
    engine.append(text[:CONTEXT])
    logits = []
    for token in text[CONTEXT:, None]:
        engine.append(token)
        logits.append(engine.logits().copy())
    return torch.tensor(np.array(logits)).double().log_softmax(1)


def started(recipe: Recipe, threads: int, text: Tokens) -> Any:
    engine = engines.load(recipe, threads, len(text) + 1)
    engine.start(len(text))
    engine.append(text[:CONTEXT])
    return engine


def measured(path: Path, own: Genai, text: Tokens, options: argparse.Namespace) -> list[str]:
    """A row of the table. `own` has kvext's own quantisation of the same model."""
    start = partial(started, threads=options.threads, text=text)
    ours, is_gguf = start(Recipe("kvext", "default", path)), path.is_file()
    peers = [start(Recipe("llama.cpp", "", path, flash)) for flash in (False, True) if is_gguf]
    races = {
        engine: partial(decode_speed, engine, text[:CONTEXT]) for engine in (own, ours, *peers)
    }
    speeds = medians(races, options.rounds)
    size = (path if is_gguf else path / "model.onnx.data").stat().st_size
    held = ours.model.core.runtime.decoder.backend.weight_bytes
    byte_time = speeds[own] * bytes_of_a_step(own) / (speeds[ours] * bytes_of_a_step(ours))
    row = [f"{size / 1e6:.0f}", f"{held / size:.2f}", f"{speeds[ours]:.0f}", f"{byte_time:.2f}"]
    row.append(f"{speeds[ours] / max(map(speeds.get, peers)):.2f}" if is_gguf else "")
    if options.speed_only:
        return row
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        row.append(f"{pool.apply(resident_bytes, [path]) / size:.2f}")
    if not is_gguf:
        return [*row, ""]
    reference = start(Recipe("llama.cpp", "F32", widened(path)))
    exact, *others = (log_probabilities(engine, text) for engine in (reference, ours, peers[0]))
    return [*row, ", ".join(f"{(exact.exp() * (exact - x)).sum(1).mean():.0e}" for x in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M, help="a Llama-family hub id, or phi3-shape")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--speed-only", action="store_true", help="skip accuracy and memory")
    options = parser.parse_args()
    folder, stem = folder_of(options.model), peer.EXPORTS / options.model.replace("/", "--")

    paths = {
        name: peer.export(folder, Path(f"{stem}-{name}"), precision, "cpu", more)
        for name, (precision, more) in EXPORTS.items()
    }
    files = to_gguf.files(folder, Path(f"{stem}-gguf"), GGUF_KINDS)
    paths |= {kind: files[kind] for kind in GGUF_KINDS}
    vocab_size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    text = prose(CONTEXT + KL_STEPS) % vocab_size
    own = {n: started(Recipe("kvext", f"int{n}", folder), options.threads, text) for n in (4, 8)}
    rows = [
        [name, *measured(path, own[8 if name in ("int8", "Q8_0") else 4], text, options)]
        for name, path in paths.items()
    ]
    print(f"{options.model} on {hardware()}, at a context of {CONTEXT}")
    header = ["file", "MB", "weights ÷ file", "tokens/s", "time a byte", "÷ llama.cpp"]
    print_table([*header, "resident ÷ file", "KL: kvext, llama.cpp"][: len(rows[0])], rows)


if __name__ == "__main__":
    main()
