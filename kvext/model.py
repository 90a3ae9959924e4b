"""A loaded checkpoint and its page pool."""

import functools
import os
import sys
from dataclasses import replace
from typing import Any

import torch

from kvext.config import Config
from kvext.errors import InputError, checked_flag, checked_int
from kvext.nn.checkpoint import read_checkpoint
from kvext.nn.decoder import Decoder
from kvext.nn.fingerprint import Fingerprinter
from kvext.nn.settings import Settings
from kvext.nn.weights import load_weights, stored_dtype
from kvext.ops import devices
from kvext.runtime.runtime import CacheStats, Runtime
from kvext.search.options import SearchOptions
from kvext.text.codec import Codec, read_codec


class Model:
    """Weights, and one pool of pages that all of the model's generators share.

    source    a Hugging Face folder or hub id, an onnxruntime-genai folder, or a Config
    device    "auto" (the source's provider, else a GPU if there is one), "cpu", "cuda" or "cuda:N"
    dtype     "auto", or "float32" for reference precision, K/V included
    quantize  "int8" or "int4", to round the weights as they load; it runs on the CPU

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
        devices.check_quantize(quantize, device)
        reference_precision = devices.is_reference_precision(dtype)
        if device != "auto":
            device = devices.choose_device(device)  # before anything is fetched
        config = source if isinstance(source, Config) else Config(source)
        device = config._device() if device == "auto" else device
        devices.check_quantize(quantize, device)
        self._device = devices.choose_device("cpu" if quantize else device)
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

    @functools.cached_property
    def _codec(self) -> Codec:
        return read_codec(self._description.source)

    @functools.cached_property
    def _guidance_vocabulary(self) -> Any:
        if not (eos := list(self._token_ids.eos)):
            raise InputError("guidance needs an end-of-sequence token, and this model has none")
        return self._codec.for_guidance(self._runtime.architecture.vocab_size, eos)


def _search_defaults(search: Settings, context_length: int) -> SearchOptions:
    try:
        return SearchOptions(max_length=context_length).updated(search.values, context_length)
    except (TypeError, InputError) as error:
        raise search.error(str(error)) from None
