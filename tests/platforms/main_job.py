"""What kvext is for, on real weights, with nothing but kvext installed. It prints the greedy
tokens, which must be the same on every platform.

usage: main_job.py MODEL
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kvext

PROMPT = "We flew to Paris, the capital of"


def started(model, tokens):
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(tokens)
    return generator


def greedy(generator, n_tokens):
    for _ in range(n_tokens):
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def edit_and_save(model):
    tokenizer = kvext.Tokenizer(model)
    generator = started(model, tokenizer.encode(PROMPT))
    print(greedy(generator.fork(), 24))
    generator.rewind_to(3)
    generator.append_tokens(tokenizer.encode(" Rome, the capital of"))
    with tempfile.TemporaryDirectory(" für 日本") as folder:
        for _ in range(2):  # the second replaces the first
            generator.save(path := Path(folder, "état sauvé.kv"))
        loaded = kvext.Generator.load(model, path)
    print(tokens := greedy(loaded, 8))
    assert "Italy" in tokenizer.decode(tokens)
    np.testing.assert_allclose(loaded.get_logits(), started(model, tokens).get_logits(), atol=2e-3)


if __name__ == "__main__":
    source = sys.argv[1]
    assert kvext.ops.native.SHARES_THREADS
    edit_and_save(kvext.Model(source, "cpu", dtype="float32", prefix_cache=False))
    quantized = kvext.Model(source, "cpu", quantize="int8")
    print(greedy(started(quantized, kvext.Tokenizer(quantized).encode(PROMPT)), 8))
    command = [sys.executable, "-m", "kvext", "generate", source, "-", "--raw", "--device=cpu"]
    question = "東京 東京 東京 東京 東京".encode()
    done = subprocess.run([*command, "--max-new-tokens=12"], input=question, capture_output=True)
    assert done.returncode == 0, done.stderr
    answer = done.stdout.decode()
    assert "東京" in answer
    print(ascii(answer.strip()))
