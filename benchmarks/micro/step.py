"""Whole decode steps of one row and of many, a prefill and a rope crossing, on random weights."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import kvext
from benchmarks import rope_switch
from benchmarks.micro.harness import OURS, Call, Harness, Result
from tests import random_models


class Sizes(NamedTuple):
    context: int
    row_counts: Sequence[int]  # The first of these is also timed with sampling.
    prefill: int


FULL = Sizes(context=512, row_counts=[16, 32, 64, 256], prefill=2048)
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


def _prefill(model: kvext.Model, prompt: list[int]) -> Call:
    def call() -> torch.Tensor:
        with kvext.Generator(model, kvext.GeneratorParams(model)) as generator:
            generator.append_tokens(prompt)
            return torch.from_numpy(generator.get_logits()[0, 0])

    return call


def _load_peer(folder: Path, device: str) -> Any:
    import transformers

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    return torch.inference_mode()(partial(model, use_cache=True, logits_to_keep=1))


def _peer_step(forward: Any, device: str, prompt: list[int], first: list[Any]) -> Call:
    output = forward(torch.tensor([prompt], device=device))
    first.append(output.logits[0, -1].float().cpu())

    def step() -> None:
        nonlocal output
        output = forward(
            output.logits[:, -1].argmax(1, keepdim=True), past_key_values=output.past_key_values
        )
        output.logits[0, -1].argmax().item()

    return step


def _peer_prefill(forward: Any, device: str, prompt: list[int]) -> Call:
    return lambda: forward(torch.tensor([prompt], device=device)).logits[0, -1].float().cpu()


def _unread_bytes(model: kvext.Model, step: Call) -> int:
    """Run a step without a recording, and return the bytes of the experts that no token chose."""
    backend, unread = model.core.runtime.decoder.backend, []
    multiply = backend.multiply_experts

    def counting(*arguments: Any) -> None:
        *_, matrix, chosen, n_experts = arguments
        unread.append(matrix.weights.nbytes // n_experts * (n_experts - len(chosen.unique())))
        multiply(*arguments)

    with mock.patch.multiple(backend, multiply_experts=counting, replay_size=lambda _: None):
        step()
    return sum(unread)


def measure(
    harness: Harness, name: str, config: dict[str, Any], quantize: str | None, sizes: Sizes
) -> Iterator[Result]:
    device, random = harness.device, np.random.default_rng(0)
    folder = random_models.write(name, config | {"pad_token_id": 0, "eos_token_id": None}, device)
    prompt, first = random.integers(1, 1000, size=sizes.context).tolist(), []
    has_peer = importlib.util.find_spec("transformers") is not None
    peer = functools.cache(partial(_load_peer, folder, device))
    makers = {}
    if has_peer:  # first, so that a disagreement is our failure
        makers["transformers"] = lambda: _peer_step(peer(), device, prompt, first)
    model = kvext.Model(folder, device=device, quantize=quantize, prefix_cache=False)
    makers[OURS] = partial(_ours, model, prompt, first, not quantize)

    def assert_near(found: torch.Tensor, expected: torch.Tensor, most_error: float = 0) -> None:
        # A GPU's bfloat16 activations drift apart over many layers; a wrong model is off by 1.4.
        error = (found - expected).norm() / expected.norm()
        most_error = most_error or (0.1 if harness.is_cuda else 0.01)
        assert error < most_error, f"a relative error of {error:.1e}"

    token_bytes = 4 * config["num_key_value_heads"] * random_models.head_dim(config)
    kv_bytes = sizes.context * config["num_hidden_layers"] * token_bytes
    # Of the embedding, a step reads only a row. Quantised, it is in 8 bits and a scale for 32.
    n_embedded = config["vocab_size"] * config["hidden_size"]
    file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    all_bytes = model.core.runtime.decoder.backend.weight_bytes
    all_bytes -= n_embedded * 34 // 32 if quantize else 2 * n_embedded
    n_bytes = all_bytes - _unread_bytes(model, _prefill(model, prompt[:1]))
    case = {"model": name, "weights": quantize or "bfloat16", "context": sizes.context}
    # The peer reads the same share of its weights, which are float32 on the CPU.
    peer_bytes = (file_bytes - 2 * n_embedded) * n_bytes // all_bytes + kv_bytes
    peers = {"transformers": peer_bytes * (1 if harness.is_cuda else 2)}
    result = Result("decode step", case, n_bytes + kv_bytes, peers, n_tokens=1)
    yield harness.compare(
        result, makers, lambda _: assert_near(first[-1], first[0]), is_whole_call=True
    )

    for n_rows in sizes.row_counts:
        prompts = random.integers(1, 1000, size=(n_rows, sizes.context))
        searches = list(SEARCHES.items())[: None if n_rows == sizes.row_counts[0] else 1]
        # Each is checked as it is made.
        steps = {label: _rows(model, prompts, options) for label, options in searches}
        n_bytes = all_bytes - _unread_bytes(model, steps[searches[0][0]]) + n_rows * kv_bytes
        result = Result(f"decode step, {n_rows} rows", case, n_bytes, n_tokens=n_rows)
        makers = {label: lambda call=call: call for label, call in steps.items()}
        yield harness.compare(result, makers, lambda _: None, is_whole_call=True)
        del steps, makers  # Their pages are then free for the next.

    long_prompt, found = random.integers(1, 1000, size=sizes.prefill).tolist(), []
    makers = (
        {"transformers": lambda: _peer_prefill(peer(), device, long_prompt)} if has_peer else {}
    )
    makers[OURS] = partial(_prefill, model, long_prompt)

    def check_prefill(logits: torch.Tensor) -> None:
        found.append(logits)
        assert_near(logits, found[0], 0.7 if quantize else 0)

    result = Result("prefill", case | {"context": sizes.prefill}, 0, n_tokens=sizes.prefill)
    yield harness.compare(result, makers, check_prefill, is_whole_call=True)

    if "rope_scaling" in config:
        times, difference = rope_switch.crossing(model, min(harness.rounds, 3))
        assert difference < 1e-3, f"the crossing's logits are off by {difference}"
        microseconds = {OURS: times["crossing"] * 1e6, "a fresh prefill": times["fresh"] * 1e6}
        yield Result("rope crossing", {"model": name, "context": 4097}, 0, {}, microseconds)
