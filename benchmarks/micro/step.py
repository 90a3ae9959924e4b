"""Whole decode steps, of one row and of sixteen, and a rope crossing, on random weights."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvext
from benchmarks import random_models, rope_switch
from benchmarks.micro.harness import OURS, Call, Harness, Result

CONTEXT = 512


SEARCHES = {
    f"{OURS}, greedy": {},
    f"{OURS}, top-k and top-p": {"do_sample": True, "top_k": 50, "top_p": 0.9},
    f"{OURS}, top-p and a penalty": {
        "do_sample": True,
        "top_k": 0,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    },
}


def _ours(model: kvext.Model, prompt: list[int], first: list[Any], is_exact: bool) -> Call:
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    # Without transformers' logits to match, the reference is a prefill, which runs other code.
    if not (first and is_exact):
        generator.append_tokens(prompt)
        first[:] = [torch.from_numpy(generator.get_logits()[0, 0])]
        generator.reset()
    generator.append_tokens(prompt[:-4])
    for token in prompt[-4:]:  # as decode steps, which also warms them up
        generator.append_tokens(token)
    first.append(torch.from_numpy(generator.get_logits()[0, 0]))
    return generator.generate_next_token


def _rows(model: kvext.Model, prompts: np.ndarray, options: dict[str, Any]) -> Call:
    params = kvext.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts), **options)
    generator = kvext.Generator(model, params)
    generator.append_tokens(prompts)
    for _ in range(3):
        logits = generator.get_logits()[:, 0]
        generator.generate_next_token()
        chosen = np.take_along_axis(logits, generator.get_next_tokens()[:, None], 1)
        most_better = options.get("top_k", 1) or 0.95 * logits.shape[1]
        assert ((logits > chosen).sum(1) < most_better).all(), "a token outside the limits"
    return generator.generate_next_token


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


def measure(
    harness: Harness, name: str, config: dict[str, Any], quantize: str | None
) -> Iterator[Result]:
    device = harness.device
    folder = random_models.write(name, config | {"pad_token_id": 0, "eos_token_id": None}, device)
    prompt, first = np.random.default_rng(0).integers(1000, size=CONTEXT).tolist(), []
    makers = {}
    if importlib.util.find_spec("transformers"):  # first, so that a disagreement is our failure
        makers["transformers"] = partial(_transformers, folder, device, prompt, first)
    model = kvext.Model(folder, device=device, quantize=quantize, prefix_cache=False)
    makers[OURS] = partial(_ours, model, prompt, first, not quantize)

    def check(_: object) -> None:
        # A GPU's bfloat16 activations drift apart over many layers; a wrong model is off by 1.4.
        error = (first[-1] - first[0]).norm() / first[0].norm()
        assert error < (0.1 if harness.is_cuda else 0.01), f"a relative error of {error:.1e}"

    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_bytes = (
        CONTEXT * config["num_hidden_layers"] * 4 * config["num_key_value_heads"] * hidden // heads
    )
    # Of the embedding, a step reads only a row. Quantised, it is in 8 bits and a scale for 32.
    n_embedded = config["vocab_size"] * hidden
    file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    n_bytes = model._loaded.runtime._decoder.backend.weight_bytes
    n_bytes -= n_embedded * 34 // 32 if quantize else 2 * n_embedded
    case = {"model": name, "weights": quantize or "bfloat16", "context": CONTEXT}
    peer_bytes = {
        "transformers": (file_bytes - 2 * n_embedded + kv_bytes) * (1 if harness.is_cuda else 2)
    }
    result = Result("decode step", case, n_bytes + kv_bytes, peer_bytes)
    yield harness.compare(result, makers, check, is_whole_call=True)

    prompts = np.random.default_rng(1).integers(1, 1000, size=(16, CONTEXT))
    makers = {name: partial(_rows, model, prompts, options) for name, options in SEARCHES.items()}
    result = Result("decode step, 16 rows", case, n_bytes + 16 * kv_bytes)
    yield harness.compare(result, makers, lambda _: None, is_whole_call=True)  # checked in `_rows`

    if "rope_scaling" in config:
        times, difference = rope_switch.crossing(model, min(harness.rounds, 3))
        assert difference < 1e-3, f"the crossing's logits are off by {difference}"
        microseconds = {OURS: times["crossing"] * 1e6, "a fresh prefill": times["fresh"] * 1e6}
        yield Result("rope crossing", {"model": name, "context": 4097}, 0, {}, microseconds)
