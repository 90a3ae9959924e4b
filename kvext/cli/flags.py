"""What the flags that commands share mean to the library."""

import sys
from argparse import Namespace
from typing import Any

import torch

from kvext.checks import checked_int
from kvext.generator import Generator
from kvext.model import Model
from kvext.ops import allowance
from kvext.params import GeneratorParams
from kvext.text.chat import Message


def load_model(flags: Namespace) -> Model:
    checked_int("--max-new-tokens", flags.max_new_tokens, low=1)
    if flags.max_cache_bytes is not None:
        checked_int("--max-cache-bytes", flags.max_cache_bytes, 1, sys.maxsize)
    torch.set_num_threads(
        allowance.threads(torch.get_num_threads())
        if flags.threads is None
        else checked_int("--threads", flags.threads, 1, 1024)
    )
    return Model(
        flags.model,
        flags.device,
        flags.dtype,
        flags.quantize,
        flags.max_cache_bytes,
        revision=flags.revision,
        cache_dtype=flags.cache_dtype,
    )


def search_options(flags: Namespace) -> dict[str, Any]:
    options = {
        "do_sample": True,
        "temperature": flags.temperature,
        "top_k": flags.top_k,
        "top_p": flags.top_p,
        "random_seed": flags.seed,
        "max_length": flags.max_length,
    }
    return {name: value for name, value in options.items() if value is not None}


def new_generator(model: Model, **options: Any) -> Generator:
    params = GeneratorParams(model)
    params.set_search_options(**options)
    return Generator(model, params)


def system_messages(flags: Namespace) -> list[Message]:
    return [] if flags.system is None else [{"role": "system", "content": flags.system}]
