"""Peak memory to load and generate from a random checkpoint of Phi-3-mini's size (7.6 GB)."""

import multiprocessing
from pathlib import Path

import numpy as np

import kvext
from benchmarks.harness.measure import hardware, print_table
from benchmarks.peers.engines import peak_resident_bytes
from tests import random_models


def peak_bytes(folder: Path) -> int:
    model = kvext.Model(folder, device="cpu")
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(range(128))
    for _ in range(16):
        generator.generate_next_token()
    assert np.isfinite(generator.get_logits()).all()
    return peak_resident_bytes()


def main() -> None:
    folder = random_models.write("phi3-mini", random_models.PHI3_MINI)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peak = pool.apply(peak_bytes, [folder])
    print(f"128 tokens of prompt and 16 generated, on {hardware()}")
    figures = [f"{x:.2f}" for x in (size / 1e9, peak / 1e9, peak / size)]
    print_table(["files, GB", "peak resident memory, GB", "ratio"], [figures])


if __name__ == "__main__":
    main()
