"""A loaded checkpoint and its page pool."""

import contextlib
import functools
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.config import Config
from kvext.errors import (
    InputError,
    as_array,
    checked_flag,
    checked_int,
    checked_items,
    checked_row_of_ids,
    checked_text,
    checked_type,
)
from kvext.nn.checkpoint import TokenIds, read_checkpoint
from kvext.nn.decoder import Decoder
from kvext.nn.fingerprint import Fingerprinter
from kvext.nn.settings import Settings
from kvext.nn.weights import load_weights, stored_dtype
from kvext.ops import devices
from kvext.runtime.runtime import CacheStats, Runtime
from kvext.search.continuous import ContinuousBatch, Outcome, Request, Result, batch_options
from kvext.search.options import SearchOptions
from kvext.search.padding import split_rows
from kvext.search.setup import Setup
from kvext.search.speculation import Speculation
from kvext.tensor import Tensor
from kvext.text.codec import Codec, has_codec, read_codec
from kvext.text.stop_strings import StopStrings

_MOST_CHARACTERS_A_TOKEN = 64  # on average; a longer text is refused without being encoded


class Model:
    """Weights, and one pool of pages that all of the model's generators share.

    source    a Hugging Face folder or hub id, an onnxruntime-genai folder, or a Config
    device    "auto" (the source's provider, else a GPU if there is one), "cpu", "cuda" or "cuda:N"
    dtype     "auto", or "float32" for reference precision, K/V included
    quantize  "int8" or "int4", to round the weights as they load; "auto" then means the CPU

    `max_cache_bytes` caps the pool. With `prefix_cache`, pages once computed are used again.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Config,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        quantize: str | None = None,
        max_cache_bytes: int | None = None,
        prefix_cache: bool = True,
    ) -> None:
        if max_cache_bytes is not None:
            max_cache_bytes = checked_int("max_cache_bytes", max_cache_bytes, 1, sys.maxsize)
        prefix_cache = checked_flag("prefix_cache", prefix_cache)
        checked_type("device", device, str | torch.device, "a string")
        devices.check_quantize(quantize)
        reference_precision = devices.is_reference_precision(dtype)
        if device != "auto":
            device = devices.choose_device(device)  # before anything is fetched
        config = source if isinstance(source, Config) else Config(source)
        device = config._device() if device == "auto" else device
        self._device = devices.choose_device("cpu" if quantize and device == "auto" else device)
        self._description = description = config._description
        checkpoint = read_checkpoint(description)
        arch = checkpoint.architecture
        self._family = checkpoint.family
        self._token_ids = description.token_ids
        if (eos := max(self._token_ids.eos, default=0)) >= arch.vocab_size:
            raise InputError(f"eos_token_id is {eos}, but the vocabulary has {arch.vocab_size} ids")
        limit = arch.context_length
        self._context_length = description.model.size("context_length", limit, high=limit)
        options = _search_defaults(description.genai.section("search"), limit)
        self._search_defaults = replace(
            options, max_length=min(options.max_length, self._context_length)
        )
        n_threads = description.session.size("intra_op_num_threads", 0, low=0, high=1024)
        backend = devices.backend_for(
            self._device, stored_dtype(checkpoint), reference_precision, n_threads, quantize
        )
        tensors = Fingerprinter(checkpoint.tensors)
        weights = load_weights(replace(checkpoint, tensors=tensors), backend)
        self._fingerprint = tensors.result(arch)
        self._precision = {"dtype": "float32" if reference_precision else "auto"}
        self._precision |= {"quantize": quantize} if quantize else {}
        self._runtime = Runtime(Decoder(arch, weights, backend), max_cache_bytes, prefix_cache)

    @property
    def type(self) -> str:
        """The model's family, such as "llama"."""
        return self._family

    @property
    def device_type(self) -> str:
        """Either "CPU" or "CUDA"."""
        return self._device.type.upper()

    def cache_stats(self) -> CacheStats:
        """The pool's `used_bytes` and `reserved_bytes`, and the `computed_tokens` so far."""
        return self._runtime.stats()

    def release_cache(self) -> None:
        """Hand back to the system every page that no generator holds."""
        self._runtime.release_cache()

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 64,
        stop: str | Iterable[str] = (),
        **search_options: Any,
    ) -> Iterator[Result]:
        """Continue each prompt, a text or ids, with up to `batch_size` of them running at once.

        Prompts are read as they are needed. Results come in their order, and hold the new part's
        `tokens`, `text` and `stop_reason`. A bad prompt raises when its turn comes.
        """
        if isinstance(prompts, Tensor | np.ndarray | torch.Tensor):
            prompts = _unpadded(as_array("prompts", prompts), self._token_ids)
        items = checked_items("prompts", prompts, "a list of prompts")
        requests = self._requests(items, checked_int("max_new_tokens", max_new_tokens))
        return _raising(self._continuous_batch(stop, search_options).run(requests))

    def __reduce__(self) -> NoReturn:
        self._runtime.__reduce__()

    def _continuous_batch(
        self, stop: str | Iterable[str], search_options: dict[str, Any]
    ) -> ContinuousBatch:
        options = batch_options(self._search_defaults, search_options, self._context_length)
        stops = StopStrings(stop)
        decode = None
        if stops.strings or "_codec" in vars(self) or has_codec(self._description.source):
            decode = functools.partial(self._codec.decode, skip_special=True)
        setup = Setup(self._runtime, self._token_ids, options, None, Speculation())
        return ContinuousBatch(setup, stops, decode)

    def _requests(self, prompts: Iterator[Any], limit: int) -> Iterator[Request | Exception]:
        for index, prompt in enumerate(prompts):
            try:
                yield Request(self._prompt_ids(prompt), limit, index)
            except (InputError, TypeError) as error:
                yield error
                return

    def _prompt_ids(self, prompt: Any, add_special: bool = False) -> list[int]:
        if isinstance(prompt, str):
            self._check_prompt_size(prompt)
            prompt = self._codec.encode(checked_text("the prompt", prompt), add_special)
        else:
            checked_items("the prompt", prompt, "text or ids")
        return checked_row_of_ids("the prompt", prompt, self._runtime.architecture.vocab_size)

    def _check_prompt_size(self, text: str) -> None:
        if len(text) > (most := _MOST_CHARACTERS_A_TOKEN * self._context_length):
            raise InputError(
                f"the prompt has {len(text)} characters, but the limit for a context of "
                f"{self._context_length} tokens is {most}"
            )

    @functools.cached_property
    def _codec(self) -> Codec:
        return read_codec(self._description.source)

    @functools.cached_property
    def _guidance_vocabulary(self) -> Any:
        if not (eos := list(self._token_ids.eos)):
            raise InputError("guidance needs an end-of-sequence token, and this model has none")
        return self._codec.for_guidance(self._runtime.architecture.vocab_size, eos)


def _unpadded(prompts: NDArray[Any], ids: TokenIds) -> Iterable[Any]:
    """An array of ids is a padded batch, as `append_tokens` takes it."""
    if prompts.ndim != 2 or prompts.dtype.kind not in "iu" or not prompts.size:
        return prompts
    return [row.tokens for row in split_rows(prompts, len(prompts), ids)]


def _raising(outcomes: Generator[Outcome, None, None]) -> Iterator[Result]:
    with contextlib.closing(outcomes):
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise type(outcome)(f"prompts[{index}]: {outcome}")
            yield outcome


def _search_defaults(search: Settings, context_length: int) -> SearchOptions:
    try:
        return SearchOptions(max_length=context_length).updated(search.values, context_length)
    except (TypeError, InputError) as error:
        raise search.error(str(error)) from None
