"""Chooses a model's device. A GPU must first run a tiny model as the CPU does.

This is the second half of the self-check. The first, in ops/self_check.py, tries each kernel alone.
"""

import itertools
import threading
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvext.loading.weights import load_weights
from kvext.nn.architecture import Checkpoint
from kvext.nn.decoder import Decoder
from kvext.nn.families import FAMILIES
from kvext.ops import devices, native, self_check
from kvext.ops.backend import Backend
from kvext.ops.cpu import CpuBackend
from kvext.ops.cuda import CudaBackend
from kvext.ops.native import FastPaths
from kvext.ops.self_check import UnusableDeviceError
from kvext.runtime.runtime import Chunking, Runtime
from kvext.settings import Settings

_CPU = torch.device("cpu")
_WIDTH = 64  # of the vocabulary, the residual stream, the one head and the MLP
_N_LAYERS = 2
_PROMPT_LENGTH = CudaBackend.most_replayed_tokens + 6  # The prefill then takes cuBLAS and SDPA.
_N_STEPS = 3  # The second builds the graph, and the third takes it again.

_checked: set[torch.device] = set()
_lock = threading.Lock()


def usable_device(device: str | torch.device) -> torch.device:
    """Return the device that a model will run on.

    If a GPU is there but cannot be used, "auto" warns and takes the CPU. Any other name raises.
    """
    chosen = devices.choose_device(device)
    if chosen == _CPU:
        return chosen
    try:
        with _lock:
            if chosen not in _checked:
                _check(chosen)
                _checked.add(chosen)
        self_check.fast_paths(chosen)
    except UnusableDeviceError as error:
        if device != "auto":
            raise
        warnings.warn(f"{error}. The model runs on the CPU.", RuntimeWarning, stacklevel=3)
        return _CPU
    return chosen


def _check(gpu: torch.device) -> None:
    fast = self_check.fast_paths(gpu)
    problem = _problem_of_a_model(gpu, fast)
    if not problem:
        return
    if fast == native.PLAIN or _problem_of_a_model(gpu, native.PLAIN):
        return self_check.rule_out(gpu, f"its test model {problem}")
    self_check.keep_to(gpu, native.PLAIN, [f"test model {problem}"])


def _problem_of_a_model(gpu: torch.device, fast: FastPaths) -> str | None:
    types = torch.bfloat16, torch.float16, torch.float32

    def on_gpu() -> Iterator[Tensor]:
        for dtype in types:
            yield _logits(CudaBackend(gpu, dtype, fast=fast), dtype)

    expected = _logits(CpuBackend(torch.float32, n_threads=1), torch.float32)
    return self_check.disagreement(on_gpu(), [expected] * len(types))


def _logits(backend: Backend, dtype: torch.dtype) -> Tensor:
    """Return the tiny model's logits after a prefill, and after each of a few decode steps."""
    checkpoint = _tiny_llama(dtype)
    weights = load_weights(checkpoint, backend)
    cache_types = dict.fromkeys(range(_N_LAYERS), backend.kv_dtype)
    decoder = Decoder(checkpoint.architecture, weights, backend, cache_types)
    runtime = Runtime(decoder, most_bytes=1 << 20, reuses_prefixes=False)
    tokens = np.random.default_rng(0).integers(_WIDTH, size=_PROMPT_LENGTH + _N_STEPS).tolist()
    row = runtime.rows.new()
    found = []
    for length in range(_PROMPT_LENGTH, len(tokens) + 1):
        row.tokens.extend(tokens[len(row.tokens) : length])
        [logits] = runtime.transactions.run(lambda: runtime.logits({row: 1}, Chunking()))[row]
        found.append(logits.values)
    return torch.from_numpy(np.stack(found))


def _tiny_llama(dtype: torch.dtype) -> Checkpoint:
    config = {
        "vocab_size": _WIDTH,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _N_LAYERS,
        "num_attention_heads": 1,
        "max_position_embeddings": 128,
    }
    architecture = FAMILIES["llama"](Settings(config, "the self-check's model"))
    names = architecture.hub_names
    matrices = names.embedding, names.head, *names.qkv, names.attention_out, *names.up, names.down
    norms = names.mixer_norm, names.mlp_norm, names.final_norm
    random = np.random.default_rng(0)
    tensors = {}
    for layer, name in itertools.product(range(_N_LAYERS), matrices + norms):
        if name in norms:
            values = np.ones(_WIDTH, np.float32)
        else:
            values = random.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5
        # Rounding to bfloat16 first gives all three dtypes the same weights.
        weight = torch.from_numpy(values).bfloat16().to(dtype)
        tensors[f"{name.format(layer=layer)}.weight"] = weight
    return Checkpoint("llama", architecture, names, tensors)
