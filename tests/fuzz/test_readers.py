import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.checkpoints import generate, new_generator, random_tokens, talker, tiny
from tests.dropin.exports import exported
from tests.loading.gguf_files import characters, pieces, write_gguf
from tests.sanitizers import ROOT

SEEDS = ROOT / "build" / "fuzz"
pytestmark = [pytest.mark.hub, pytest.mark.slow]


NEWER = "gemma4", "gpt_oss", "lfm2", "qwen3_5", "qwen3_yarn"


def write_seeds():
    shutil.rmtree(SEEDS, ignore_errors=True)
    shutil.copytree(talker().folder, SEEDS / "folder-talker")
    settings = {"eos_token": {"content": "</s>"}, "chat_template": [{"name": "a", "template": ""}]}
    (SEEDS / "folder-talker" / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in "llama3", "gpt2", "qwen2_windowed", "phi4_mini", "phimoe", *NEWER:
        shutil.copytree(tiny(name).folder, SEEDS / f"folder-{name}")
    shutil.copytree(tiny("llama", torch.float16, "20KB").folder, SEEDS / "folder-sharded")
    skipped = shutil.ignore_patterns("tokenizer*", "cache")
    recipes = [("phi3_128k", "fp32"), ("qwen3", "fp16"), ("llama_tied", "int4")]
    recipes += [("llama_wide", "int4", "cpu", "algo_config=k_quant_mixed")]
    for recipe in [*recipes, ("qwen3_wide", "int4", "cpu", "use_qdq=true")]:
        shutil.copytree(exported(*recipe).folder, SEEDS / f"export-{recipe[0]}", ignore=skipped)
    for folder in SEEDS.iterdir():
        for name in "tokenizer.json", "chat_template.jinja":
            shutil.copy(talker().folder / name, folder)
    for name, kind in (
        ("llama_wide", "Q4_K"),
        ("phi3_128k", {"": "F16", "qkv": "Q8_0"}),
        ("gpt2", "F16"),
    ):
        vocabulary = characters if name == "gpt2" else pieces
        write_gguf(SEEDS / f"{name}.gguf", name, kind, vocabulary)
    kinds = [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2, "random_seed": 0}]
    for index, options in enumerate(kinds):
        generator = new_generator(talker().load(), random_tokens(30), **options)
        generator.append_embeddings(np.ones((2, 48)))
        generator.compact(range(1, 32), row=0)
        generate(generator, 3)
        generator.get_logits()
        generator.save(SEEDS / f"state-{index}")
    for name in "gemma4", "qwen3_5":
        new_generator(tiny(name).load(), random_tokens(40)).save(SEEDS / f"state-of-{name}")


def test_damaged_files_are_taken_or_refused_within_a_memory_cap():
    write_seeds()
    command = [sys.executable, "-m", "tests.fuzz.readers", SEEDS, "--cases=150", "--seconds=10"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(r"(\w+): (\d+) taken, (\d+) refused", done.stdout)
    assert len(counts) == 5
    for reader, n_taken, n_refused in counts:
        assert int(n_taken) > 0
        assert int(n_refused) > 0 or reader == "batches"
