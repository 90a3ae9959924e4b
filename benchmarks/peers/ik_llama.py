"""ik_llama.cpp, a fork of llama.cpp with other CPU kernels, through ik-llama-cpp-python.

That package's own class takes only text and cannot rewind, so this calls its bindings of the C API.
"""

import ctypes
import functools
from pathlib import Path

import numpy as np
from ik_llama_cpp import _ctypes_api as api
from ik_llama_cpp._lib_loader import load_shared_library
from numpy.typing import NDArray

from benchmarks.peers.engines import Tokens

_LIBRARY = load_shared_library()
# The library logs every tensor that it loads, unless it is given a function for that.
_DROP_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


@functools.cache
def _model(path: Path) -> int:
    """Load the file with the options for speed, which are off by default."""
    _LIBRARY.llama_log_set(_DROP_LOG, None)
    api.llama_backend_init()
    settings = api.llama_model_default_params()
    settings.use_mmap = False
    settings.repack_tensors = settings.merge_qkv = True
    model = api.llama_model_load_from_file(bytes(path), settings)
    assert model, f"ik_llama.cpp could not load {path}"
    return model


class IkLlama:
    def __init__(self, path: Path, threads: int, capacity: int, flash: bool) -> None:
        model = _model(path)
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn = flash
        self._context = ctypes.c_void_p(api.llama_init_from_model(model, settings))
        assert self._context, f"ik_llama.cpp could not make a context of {capacity} tokens"
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._length = 0

    def start(self, capacity: int) -> None:
        self.rewind(0)

    def append(self, tokens: Tokens) -> None:
        ids = (api.llama_token * len(tokens))(*tokens.tolist())
        batch = api.llama_batch(len(ids), ids, all_pos_0=self._length, all_pos_1=1)
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._length += len(ids)

    def rewind(self, length: int) -> None:
        _LIBRARY.llama_kv_cache_seq_rm(self._context, 0, length, -1)
        self._length = length

    def step(self) -> None:
        self.append(self.logits().argmax(keepdims=True))

    def logits(self) -> NDArray[np.float32]:
        logits = api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, [self._vocab_size])
