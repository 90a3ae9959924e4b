"""Sampling, and a generate loop for a user's own torch model or one from transformers."""

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from kvext.checks import (
    INT32_MAX,
    checked_choice,
    checked_float,
    checked_floats,
    checked_ids,
    checked_int,
    checked_row_of_ids,
    checked_type,
)
from kvext.errors import InputError
from kvext.integrations.paged_cache import PagedCache
from kvext.ops import native
from kvext.ops.overrides import overriding
from kvext.ops.uploads import uploaded
from kvext.runtime.logits import RowLogits
from kvext.sampling.candidates import SamplingParams
from kvext.sampling.inputs import SamplingInput
from kvext.sampling.sampler import sample_all


def sample(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Return a token for each row: [batch, vocab] gives [batch]. Draw from torch's random state.

    Temperature comes first (0 is greedy); then top-k (0 is off, and ties with the k-th value stay);
    then top-p (a token stays if the probability before it is under `top_p`).
    """
    checked_type("logits", logits, Tensor, "a torch.Tensor")
    if logits.ndim != 2 or not logits.shape[1]:
        raise InputError(f"logits has shape {list(logits.shape)}, but must be [batch, vocab]")
    params = _checked_params(temperature, top_k, top_p)
    on_gpu = logits.is_cuda and logits.is_floating_point() and native.has_kernels_for(logits.device)
    rows = logits.detach().float() if on_gpu else checked_floats("logits", logits)
    random_state = torch.get_rng_state()
    if params.temperature > 0:
        uniforms = torch.rand(len(rows), dtype=torch.float64, device="cpu").tolist()
    else:
        uniforms = [0.0] * len(rows)
    inputs = [
        SamplingInput(RowLogits(row), None, params, uniform)
        for row, uniform in zip(rows, uniforms, strict=True)
    ]
    try:
        samples = sample_all(inputs)
    except InputError:
        torch.set_rng_state(random_state)
        raise
    tokens = torch.tensor([each.token for each in samples], dtype=torch.long, device="cpu")
    return uploaded(tokens, logits.device)


def _checked_params(temperature: float, top_k: int, top_p: float) -> SamplingParams:
    return SamplingParams(
        checked_float("temperature", temperature, low=0),
        checked_int("top_k", top_k, high=sys.maxsize),
        max(checked_float("top_p", top_p, 0, 1), 1e-30),  # here, 0 keeps only the best token
    )


class CachedModel(Protocol):
    """Runs a model on new tokens, and caches the K/V of all the tokens that it has been given."""

    max_seq_len: int
    rope_threshold: int  # past this length, all K/V must be computed again

    def clear_cache(self) -> None: ...

    def __call__(self, tokens: Tensor) -> Tensor:
        """Run tokens [batch, new], and return the last position's logits, [batch, vocab]."""


class _OwnModel:
    """Runs a model that takes `kv_caches`, with a `PagedCache`."""

    rope_threshold = INT32_MAX

    def __init__(self, model: Any, batch_size: int, weight: Tensor | None) -> None:
        def size(name: str) -> int:
            if not hasattr(getattr(model, "config", None), name):
                raise InputError(
                    f"model.config has no {name}: generate needs n_layers, n_kv_heads, head_dim "
                    "and max_seq_len"
                )
            return checked_int(f"model.config.{name}", getattr(model.config, name), low=1)

        self._model = model
        cache = PagedCache(
            size("n_layers"),
            size("n_kv_heads"),
            size("head_dim"),
            batch_size,
            dtype=None if weight is None else weight.dtype,
            device=None if weight is None else weight.device,
        )
        self._layers = list(cache)
        self.max_seq_len = size("max_seq_len")

    def clear_cache(self) -> None:
        for layer in self._layers:
            layer.storage.truncate(0)

    def __call__(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._model(tokens, kv_caches=self._layers)
        checked_type("the model's result", logits, Tensor, "a tensor of logits")
        if logits.ndim != 3 or len(logits) != len(tokens):
            raise InputError(
                f"the model returned shape {list(logits.shape)}, but logits must be "
                f"[batch, len, vocab] = [{len(tokens)}, {tokens.shape[1]}, any]"
            )
        return logits[:, -1]


def generate(
    model: torch.nn.Module,
    prompt_tokens: Any,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    eos_token_id: Any = None,
    context_overflow: str = "error",
) -> Tensor:
    """Return the prompt [batch, prompt_len] with up to `max_new_tokens` more tokens in each row.

    `model` is a transformers causal model, or has a `config` with n_layers, n_kv_heads, head_dim
    and max_seq_len, and returns logits from `model(tokens, kv_caches=layers)`.
    """
    checked_type("model", model, torch.nn.Module, "a torch.nn.Module")
    _checked_params(temperature, top_k, top_p)
    n_new = checked_int("max_new_tokens", max_new_tokens)
    slides = checked_choice("context_overflow", context_overflow, ("error", "slide")) == "slide"
    if eos_token_id is None:
        eos_token_id = []
    elif isinstance(eos_token_id, set | frozenset):
        eos_token_id = list(eos_token_id)
    stop_ids = checked_row_of_ids("eos_token_id", eos_token_id, INT32_MAX)
    prompt = torch.from_numpy(checked_ids("prompt_tokens", prompt_tokens, INT32_MAX))
    if prompt.ndim != 2 or not prompt.numel():
        raise InputError(
            f"prompt_tokens has shape {list(prompt.shape)}, "
            "but must be [batch, prompt_len], both at least 1"
        )
    batch, length = prompt.shape
    tensors = itertools.chain(model.parameters(), model.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    cached = _with_cache(model, batch, weight)
    if n_new and length + n_new > cached.max_seq_len and not slides:
        raise InputError(
            f"prompt_len {length} plus max_new_tokens {n_new} is past max_seq_len "
            f"{cached.max_seq_len}: ask for fewer, or pass context_overflow='slide'"
        )

    result_device = prompt_tokens.device if isinstance(prompt_tokens, Tensor) else None
    device = result_device if weight is None else weight.device
    tokens = torch.empty(batch, length + n_new, dtype=torch.long, device=device)
    tokens[:, :length] = prompt
    stops = tokens.new_tensor(stop_ids)

    def extended(length: int) -> Tensor:
        has_ended = tokens.new_zeros(batch, dtype=torch.bool)
        start = end = 0  # the cache holds tokens[:, start:end]
        while length < tokens.shape[1] and not (len(stops) and has_ended.all()):
            if length - start > cached.max_seq_len:  # slide: keep the latest half of the context
                start = end = length - max(1, cached.max_seq_len // 2)
                cached.clear_cache()
            elif end - start <= cached.rope_threshold < length - start:
                end = start
                cached.clear_cache()
            logits = cached(tokens[:, end:length].contiguous())
            sampled = sample(logits, temperature, top_k, top_p).to(tokens)
            tokens[:, length] = torch.where(has_ended, tokens[:, length - 1], sampled)
            has_ended |= torch.isin(sampled, stops)
            end = length
            length += 1
        return tokens[:, :length]

    return _evaluating(model, lambda: extended(length)).to(result_device).contiguous()


def _with_cache(model: torch.nn.Module, batch_size: int, weight: Tensor | None) -> CachedModel:
    # We know a transformers model by its config's class. That also finds one that torch.compile or
    # peft has wrapped, and needs no import of transformers.
    config_classes = type(getattr(model, "config", None)).__mro__
    is_transformers = any(each.__module__.startswith("transformers.") for each in config_classes)
    if is_transformers and not any(
        "kv_caches" in inspect.signature(module.forward).parameters for module in model.modules()
    ):
        from kvext.integrations.transformers import CausalModel

        return CausalModel(model)
    return _OwnModel(model, batch_size, weight)


def _evaluating(model: torch.nn.Module, work: Callable[[], Tensor]) -> Tensor:
    """Call `work` in eval mode and without gradients, and then restore each module's mode."""
    # Parents come first, which matters because `train` also sets the mode of a module's children.
    modes = {module: module.training for module in model.modules()}
    had_gradients = torch.is_grad_enabled()

    def change() -> None:
        model.eval()
        torch.set_grad_enabled(False)

    def restore() -> None:
        torch.set_grad_enabled(had_gradients)
        for module, was_training in modes.items():
            if module.training != was_training:
                module.train(was_training)

    return overriding(change, restore, work)
