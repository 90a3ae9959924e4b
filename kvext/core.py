"""A loaded model as the rest of kvext sees it. `kvext.Model` is the public front of one."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvext.checks import checked_type
from kvext.disk.disk_cache import DiskCache
from kvext.disk.folder import Folder
from kvext.disk.identity import model_identity
from kvext.errors import InputError, shown
from kvext.loading.adapters import has_adapter, read_adapter
from kvext.loading.description import Description, read_checkpoint, read_texts
from kvext.loading.encoder_tensors import EncoderTensors
from kvext.loading.fingerprint import Fingerprinter
from kvext.loading.generation_config import check_implemented
from kvext.loading.source import Source
from kvext.loading.weights import load_weights, stored_dtype
from kvext.nn.adapter import Adapter
from kvext.nn.cache_types import CacheTypes
from kvext.nn.decoder import Decoder
from kvext.ops import devices
from kvext.options import Options
from kvext.runtime.layout import row_sizes
from kvext.runtime.runtime import Runtime
from kvext.sampling.token_rules import TokenRules
from kvext.settings import Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec
from kvext.text.grammar import Grammar, compile_grammar
from kvext.vision.vision import Vision

_GRAMMARS_KEPT = 64


class ModelCore:
    """Assembles a checkpoint's weights, runtime, vocabulary, vision, adapters and defaults."""

    def __init__(
        self,
        description: Description,
        device: torch.device,
        reference_precision: bool,
        quantize: str | None,
        max_cache_bytes: int | None,
        prefix_cache: bool,
        cache_dtype: str,
        folder: Folder | None,
    ) -> None:
        check_implemented(description.generation)
        # The small files are fetched first, so a cache that has the weights has them too.
        self.texts = read_texts(description)
        # As in transformers, an adapter beside the weights applies unless another is named.
        is_adapted = isinstance(description.config, Settings) and has_adapter(description.source)
        opened: dict[Path, os.stat_result] = {}
        source = description.source.recording(opened)
        checkpoint = read_checkpoint(replace(description, source=source))
        arch = checkpoint.architecture
        self.description = description
        self.device = device
        self.family = checkpoint.family
        self.vocab_size = arch.vocab_size
        self.token_ids = description.token_ids
        eos = max(self.token_ids.eos, default=0)
        if eos >= arch.vocab_size:
            raise InputError(f"eos_token_id is {eos}, but the vocabulary has {arch.vocab_size} ids")
        self.token_rules = TokenRules(description.generation, arch.vocab_size, self.token_ids.eos)
        limit = arch.context_length
        self.context_length = description.model.size("context_length", limit, high=limit)
        defaults = _search_defaults(description.genai.section("search"), limit)

        n_threads = description.session.size("intra_op_num_threads", 0, low=0, high=1024)
        self._backend = devices.backend_for(
            device, stored_dtype(checkpoint), reference_precision, n_threads, quantize
        )
        tensors = Fingerprinter(checkpoint.tensors)
        weights = load_weights(replace(checkpoint, tensors=tensors), self._backend)
        self.fingerprint = tensors.result(arch)
        # A saved generator can be loaded only where these arguments are the same.
        self.precision = {"dtype": "float32" if reference_precision else "auto"}
        if quantize:
            self.precision["quantize"] = quantize
        if cache_dtype != "auto":
            self.precision["cache_dtype"] = cache_dtype
        self._cache_types = CacheTypes(arch, weights, self._backend)
        if cache_dtype == "int8":
            self._cache_types.use_int8(functools.partial(row_sizes, arch))
        decoder = Decoder(arch, weights, self._backend, self._cache_types.chosen)
        self.runtime = Runtime(decoder, max_cache_bytes, prefix_cache)
        self.runtime.watches_overflow = self._cache_types.may_overflow()
        self.disk: DiskCache | None = None
        if folder:
            folder.open()
            settings = arch, checkpoint.names, self.fingerprint, self.precision
            identity = model_identity(folder, opened, device, settings)
            self.disk = DiskCache(self.runtime, folder, identity)
        # Image encoders overflow in float16, so their only half precision is bfloat16.
        is_bfloat16 = self._backend.activation_dtype == torch.bfloat16
        self.vision = Vision(description, device, torch.bfloat16 if is_bfloat16 else torch.float32)

        self._grammars: dict[tuple[str, str, bool], Grammar] = {}
        # For each kvext.Adapters of this model: its adapters, by name.
        self.adapters_of: WeakKeyDictionary[Any, dict[str, Adapter]] = WeakKeyDictionary()
        self.defaults = replace(
            defaults,
            max_length=min(defaults.max_length, self.context_length),
            adapter=self.read_adapter(description.source) if is_adapted else None,
        )

    def read_adapter(self, source: Source) -> Adapter:
        base = functools.cache(lambda: read_checkpoint(self.description).tensors)
        encoder = None
        if self.vision.takes_images:
            encoder = functools.cache(lambda: EncoderTensors(self.description.source))

        def read() -> Adapter:
            adapter = read_adapter(source, self.runtime.architecture, self._backend, base, encoder)
            self._cache_types.check(adapter, source.name)
            if self._cache_types.may_overflow(adapter):
                self.runtime.watches_overflow = True
            return adapter

        # Its weights must be allocated and copied on the stream that will read them.
        return self._backend.in_order(read)

    def adapter(self, adapters: Any, name: Any) -> Adapter | None:
        """Return the adapter of that name in a `kvext.Adapters`, or None for the name None."""
        if name is None:
            return None
        checked_type("name", name, str, "a string or None")
        by_name = next((own for each, own in self.adapters_of.items() if each is adapters), None)
        if by_name is None:
            raise InputError(
                f"adapters is {shown(adapters)}, but must be a kvext.Adapters of this model"
            )
        if name not in by_name:
            raise InputError(f"no adapter is named {shown(name)}: there are {shown(list(by_name))}")
        return by_name[name]

    def with_search_options(self, options: Options, changes: Mapping[str, Any]) -> Options:
        """Return the options with those changes, checked against this model's sizes."""
        return options.with_search_options(changes, self.context_length, self.vocab_size)

    @property
    def codec(self) -> Codec:
        return self.texts.codec

    @property
    def chat(self) -> Chat:
        return self.texts.chat

    def grammar(self, kind: str, text: str, skips_forced: bool = False) -> Grammar:
        """Return the compiled grammar. Prompts often repeat one, so the latest are kept."""
        key = kind, text, skips_forced
        grammar = self._grammars.get(key)
        if grammar is None:
            special_ids = frozenset([*self.codec.special.values(), *self.token_ids.eos])
            grammar = compile_grammar(*key, self.guidance_vocabulary, special_ids)
            self._grammars = dict([*self._grammars.items(), (key, grammar)][-_GRAMMARS_KEPT:])
        return grammar

    @functools.cached_property
    def guidance_vocabulary(self) -> Any:
        """The vocabulary as llguidance takes it. Its version 1.5 takes only one stop id."""
        if not self.token_ids.eos:
            raise InputError("guidance needs an end-of-sequence token, and this model has none")
        return self.codec.for_guidance(self.vocab_size, self.token_ids.eos[0])


def _search_defaults(search: Settings, context_length: int) -> Options:
    try:
        return Options(context_length).with_search_options(search.values, context_length)
    except (TypeError, InputError) as error:
        raise search.error(str(error)) from None
