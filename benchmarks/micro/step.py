"""A whole greedy decode step at batch 1, and a rope crossing, on random weights."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvext
from benchmarks import random_models, rope_switch
from benchmarks.micro.harness import OURS, Call, Harness, Result, experimental

CONTEXT = 512


def _ours(
    folder: Path, device: str, is_experimental: bool, prompt: list[int], first: list[Any]
) -> Call:
    model = kvext.Model(folder, device=device, prefix_cache=False)
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    if not first:  # without transformers, the reference is a prefill, which attends by other code
        generator.append_tokens(prompt)
        first.append(torch.from_numpy(generator.get_logits()[0, 0]))
        generator.reset()

    def step() -> None:
        with experimental(is_experimental):
            generator.generate_next_token()

    with experimental(is_experimental):
        generator.append_tokens(prompt[:-4])
        for token in prompt[-4:]:  # as decode steps, which also warms them up
            generator.append_tokens(token)
    first.append(torch.from_numpy(generator.get_logits()[0, 0]))
    return step


def _transformers(folder: Path, device: str, prompt: list[int], first: list[Any]) -> Call:
    import transformers

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    forward = torch.inference_mode()(partial(model, use_cache=True, logits_to_keep=1))
    output = forward(torch.tensor([prompt], device=device))
    first.append(output.logits[0, -1].float().cpu())

    def step() -> None:
        nonlocal output
        output = forward(
            output.logits[:, -1].argmax(1, keepdim=True), past_key_values=output.past_key_values
        )
        output.logits[0, -1].argmax().item()

    return step


def measure(harness: Harness, name: str, config: dict[str, Any]) -> Iterator[Result]:
    device = harness.device
    folder = random_models.write(name, config | {"pad_token_id": 0, "eos_token_id": None}, device)
    prompt, first = np.random.default_rng(0).integers(1000, size=CONTEXT).tolist(), []
    makers = {}
    if importlib.util.find_spec("transformers"):  # first, so that a disagreement is our failure
        makers["transformers"] = partial(_transformers, folder, device, prompt, first)
    for contender, on in harness.flavours().items():
        makers[contender] = partial(_ours, folder, device, on, prompt, first)

    def check(_: object) -> None:
        # A GPU's bfloat16 activations drift apart over many layers; a wrong model is off by 1.4.
        error = (first[-1] - first[0]).norm() / first[0].norm()
        assert error < (0.1 if harness.is_cuda else 0.01), f"a relative error of {error:.1e}"

    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_bytes = (
        CONTEXT * config["num_hidden_layers"] * 4 * config["num_key_value_heads"] * hidden // heads
    )
    file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    n_bytes = file_bytes - 2 * config["vocab_size"] * hidden + kv_bytes  # the embedding is not read
    yield harness.compare(
        Result("decode step", {"model": name, "context": CONTEXT}, n_bytes), makers, check
    )

    if "rope_scaling" in config:
        times, difference = rope_switch.crossing(
            kvext.Model(folder, device=device, prefix_cache=False), min(harness.rounds, 3)
        )
        assert difference < 1e-3, f"the crossing's logits are off by {difference}"
        microseconds = {OURS: times["crossing"] * 1e6, "a fresh prefill": times["fresh"] * 1e6}
        yield Result("rope crossing", {"model": name, "context": 4097}, 0, microseconds)
