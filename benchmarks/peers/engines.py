"""kvext and its peers behind one interface. Each imports only its own library."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class Recipe(NamedTuple):
    library: str  # "kvext", "onnxruntime-genai", "llama.cpp", "ik_llama.cpp" or "OpenVINO"
    precision: str
    path: Path
    flash: bool = False
    cache: str = ""  # the K/V's type, if it is not the default

    @property
    def name(self) -> str:
        return f"{self.library} {self.precision}" + f", {self.cache} K/V" * bool(self.cache)


class Engine(Protocol):
    def start(self, capacity: int) -> None: ...
    def append(self, tokens: Tokens) -> None: ...
    def rewind(self, length: int) -> None: ...
    def step(self) -> None: ...
    def logits(self) -> NDArray[np.float32]: ...


class Genai:
    """One script drives both kvext and onnxruntime-genai."""

    def __init__(self, library: Any, model: Any) -> None:
        self.library, self.model = library, model

    def start(self, capacity: int, **options: Any) -> None:
        self.generator = None  # frees the last one first
        params = self.library.GeneratorParams(self.model)
        params.set_search_options(
            **{"max_length": capacity, "min_length": capacity, "do_sample": False} | options
        )
        self.generator = self.library.Generator(self.model, params)

    def append(self, tokens: Tokens) -> None:
        self.generator.append_tokens(tokens)

    def rewind(self, length: int) -> None:
        self.generator.rewind_to(length)

    def step(self) -> None:
        self.generator.generate_next_token()

    def logits(self) -> NDArray[np.float32]:
        return self.generator.get_logits()[0, 0]


class LlamaCpp:
    def __init__(self, recipe: Recipe, threads: int, capacity: int) -> None:
        import llama_cpp

        self._get_logits = llama_cpp.llama_get_logits_ith
        kv_type = getattr(llama_cpp, f"GGML_TYPE_{recipe.cache.upper() or 'F16'}")
        self._llama = llama_cpp.Llama(
            str(recipe.path),
            n_ctx=capacity,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=recipe.flash,
            type_k=kv_type,
            type_v=kv_type,
            verbose=False,
        )
        self._vocab_size = self._llama.n_vocab()

    def start(self, capacity: int) -> None:
        self.rewind(0)

    def append(self, tokens: Tokens) -> None:
        self._llama.eval(tokens.tolist())

    def rewind(self, length: int) -> None:
        self._llama.n_tokens = length

    def step(self) -> None:
        self._llama.eval([int(self.logits().argmax())])

    def logits(self) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(self._get_logits(self._llama.ctx, -1), [self._vocab_size])


def quantize_of(precision: str) -> str | None:
    """Return the value of kvext's `quantize` argument for one of its precisions."""
    return None if precision == "default" else precision


def load(recipe: Recipe, threads: int, capacity: int = 0) -> Any:
    if recipe.library == "llama.cpp":
        return LlamaCpp(recipe, threads, capacity)
    if recipe.library == "ik_llama.cpp":
        from benchmarks.peers.ik_llama import IkLlama

        return IkLlama(recipe.path, threads, capacity, recipe.flash)
    if recipe.library == "OpenVINO":
        from benchmarks.peers.openvino import OpenVino

        return OpenVino(recipe.path, threads)
    if recipe.library == "kvext":
        import torch

        import kvext

        torch.set_num_threads(threads)
        quantize = quantize_of(recipe.precision)
        options = {"prefix_cache": False, "cache_dtype": recipe.cache or "auto"}
        return Genai(kvext, kvext.Model(recipe.path, "cpu", quantize=quantize, **options))
    from tests import peer

    return Genai(peer.module(), peer.load(recipe.path, threads))


def peak_megabytes(recipe: Recipe, threads: int, prompt: Tokens, n_steps: int) -> float:
    """For a new process: its peak resident memory after a load, a prefill and some steps."""
    engine = load(recipe, threads, len(prompt) + n_steps + 1)
    engine.start(len(prompt) + n_steps + 1)
    engine.append(prompt)
    for _ in range(n_steps):
        engine.step()
    return peak_resident_bytes() / 1e6


def first_token(recipe: Recipe, threads: int, prompt: Tokens) -> float:
    """For a new process: the time of day at which it has loaded and run the prompt."""
    engine = load(recipe, threads, len(prompt) + 1)
    engine.start(len(prompt) + 1)
    engine.append(prompt)
    return time.time()


def peak_resident_bytes() -> int:
    """Unlike getrusage, this leaves out what the parent held when it started us."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


if __name__ == "__main__":
    fields, threads, prompt, n_steps = json.loads(input())
    recipe = Recipe(*fields)._replace(path=Path(fields[2]))
    task = recipe, threads, np.array(prompt, np.int32)
    print(peak_megabytes(*task, n_steps) if n_steps else first_token(*task))
