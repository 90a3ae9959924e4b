"""A loaded checkpoint and its page pool."""

import functools
import os
from typing import Any

import torch

from kvext.errors import InputError
from kvext.nn.checkpoint import describe, read_checkpoint
from kvext.nn.decoder import Decoder
from kvext.nn.weights import load_weights, stored_dtype
from kvext.ops import devices
from kvext.runtime.runtime import CacheStats, Runtime
from kvext.search.options import SearchOptions
from kvext.source import Source
from kvext.text.codec import Codec, read_codec


class Model:
    """Weights, and one pool of pages that all of the model's generators share.

    source  a Hugging Face folder or hub id
    device  "auto" (a GPU if there is one), "cpu", "cuda" or "cuda:N"
    dtype   "auto", or "float32" for reference precision, K/V included
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
    ) -> None:
        self._device = devices.choose_device(device)
        reference_precision = devices.is_reference_precision(dtype)
        self._source = Source(source)
        self._description = describe(self._source)
        checkpoint = read_checkpoint(self._source, self._description)
        arch = checkpoint.architecture
        self._family = checkpoint.family
        if (eos := max(self._description.token_ids.eos, default=0)) >= arch.vocab_size:
            raise InputError(f"eos_token_id is {eos}, but the vocabulary has {arch.vocab_size} ids")
        try:
            self._search_defaults = SearchOptions(max_length=arch.context_length).updated(
                self._description.search_defaults, arch.context_length
            )
        except (TypeError, InputError) as error:
            raise InputError(f"the search defaults of {self._source.name}: {error}") from None
        backend = devices.backend_for(self._device, stored_dtype(checkpoint), reference_precision)
        self._runtime = Runtime(Decoder(arch, load_weights(checkpoint, backend), backend))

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

    @functools.cached_property
    def _codec(self) -> Codec:
        return read_codec(self._source)

    @functools.cached_property
    def _guidance_vocabulary(self) -> Any:
        if not (eos := list(self._description.token_ids.eos)):
            raise InputError("guidance needs an end-of-sequence token, and this model has none")
        return self._codec.for_guidance(self._runtime.architecture.vocab_size, eos)
