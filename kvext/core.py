"""A model as the rest of kvext sees it. `kvext.Model` is the public face of one of these."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.loading.adapters import has_adapter, read_adapter
from kvext.loading.description import Description, read_checkpoint, read_texts
from kvext.loading.fingerprint import Fingerprinter
from kvext.loading.source import Source
from kvext.loading.weights import load_weights, stored_dtype
from kvext.nn.adapter import Adapter
from kvext.nn.cache_types import CacheTypes
from kvext.nn.decoder import Decoder
from kvext.ops import devices
from kvext.runtime.runtime import Runtime
from kvext.search.guidance import Grammar, compile_grammar
from kvext.search.options import SearchOptions
from kvext.search.request import Setup
from kvext.settings import Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec

_GRAMMARS_KEPT = 64


class ModelCore:
    def __init__(
        self,
        description: Description,
        device: torch.device,
        reference_precision: bool,
        quantize: str | None,
        max_cache_bytes: int | None,
        prefix_cache: bool,
        cache_dtype: str,
    ) -> None:
        checkpoint = read_checkpoint(description)
        arch, self.texts = checkpoint.architecture, read_texts(description)
        self.description, self.device, self.family = description, device, checkpoint.family
        self.vocab_size, self.token_ids = arch.vocab_size, description.token_ids
        if (eos := max(self.token_ids.eos, default=0)) >= arch.vocab_size:
            raise InputError(f"eos_token_id is {eos}, but the vocabulary has {arch.vocab_size} ids")
        limit = arch.context_length
        self.context_length = description.model.size("context_length", limit, high=limit)
        options = _search_defaults(description.genai.section("search"), limit)
        self.search_defaults = replace(
            options, max_length=min(options.max_length, self.context_length)
        )
        n_threads = description.session.size("intra_op_num_threads", 0, low=0, high=1024)
        backend = devices.backend_for(
            device, stored_dtype(checkpoint), reference_precision, n_threads, quantize
        )
        tensors = Fingerprinter(checkpoint.tensors)
        weights = load_weights(replace(checkpoint, tensors=tensors), backend)
        self.fingerprint = tensors.result(arch)
        self.precision = {"dtype": "float32" if reference_precision else "auto"}
        self.precision |= {"quantize": quantize} if quantize else {}
        self.precision |= {"cache_dtype": cache_dtype} if cache_dtype != "auto" else {}
        self._backend = backend
        self._cache_types = CacheTypes(arch, weights, backend, cache_dtype == "int8")
        # Each kvext.Adapters of this model, and its adapters by name.
        self.adapters_of: WeakKeyDictionary[Any, dict[str, Adapter]] = WeakKeyDictionary()
        decoder = Decoder(arch, weights, backend, self._cache_types.chosen)
        self.runtime = Runtime(decoder, max_cache_bytes, prefix_cache)
        self._grammars: dict[tuple[str, str, bool], Grammar] = {}
        # As in transformers, an adapter beside the weights applies unless another is named.
        is_adapted = isinstance(description.config, Settings) and has_adapter(description.source)
        self.own_adapter = self.read_adapter(description.source) if is_adapted else None

    def default_setup(self) -> Setup:
        return Setup(self.runtime, self.token_ids, self.search_defaults, adapter=self.own_adapter)

    def read_adapter(self, source: Source) -> Adapter:
        base = functools.cache(lambda: read_checkpoint(self.description).tensors)
        # Its weights must be allocated and copied on the stream that will read them.
        with self._backend.in_order():
            adapter = read_adapter(source, self.runtime.architecture, self._backend, base)
            self._cache_types.check(adapter, source.name)
        return adapter

    def adapter(self, adapters: Any, name: Any) -> Adapter | None:
        """A name of None is the base model."""
        if name is None:
            return None
        checked_type("name", name, str, "a string or None")
        owned = next((known for own, known in self.adapters_of.items() if own is adapters), None)
        if owned is None:
            raise InputError(
                f"adapters is {shown(adapters)}, but must be a kvext.Adapters of this model"
            )
        if name not in owned:
            raise InputError(f"no adapter is named {shown(name)}: there are {shown(list(owned))}")
        return owned[name]

    def updated(self, options: SearchOptions, changes: Mapping[str, Any]) -> SearchOptions:
        return options.updated(changes, self.context_length, self.vocab_size)

    @property
    def codec(self) -> Codec:
        return self.texts.codec

    @property
    def chat(self) -> Chat:
        return self.texts.chat

    def codec_if_any(self) -> Codec | None:
        return self.codec if self.texts.has_codec else None

    def grammar(self, kind: str, text: str, skips_forced: bool = False) -> Grammar:
        """Prompts often repeat a grammar, so the latest are kept."""
        key = kind, text, skips_forced
        if (grammar := self._grammars.get(key)) is None:
            ends = frozenset([*self.codec.special.values(), *self.token_ids.eos])
            grammar = compile_grammar(
                *key, self.guidance_vocabulary, self.vocab_size, ends, self.token_ids.eos
            )
            self._grammars = dict([*self._grammars.items(), (key, grammar)][-_GRAMMARS_KEPT:])
        return grammar

    @functools.cached_property
    def guidance_vocabulary(self) -> Any:
        if not (eos := self.token_ids.eos):
            raise InputError("guidance needs an end-of-sequence token, and this model has none")
        return self.codec.for_guidance(self.vocab_size, eos[0])


def _search_defaults(search: Settings, context_length: int) -> SearchOptions:
    try:
        return SearchOptions(max_length=context_length).updated(search.values, context_length)
    except (TypeError, InputError) as error:
        raise search.error(str(error)) from None
