"""Turns the flags that several commands share into a model, options and adapters."""

import json
import os
import sys
from argparse import Namespace
from typing import Any

import torch

from kvext.adapters import Adapters
from kvext.arguments import ONE_REPLY
from kvext.checks import checked_int, checked_path
from kvext.config import Config
from kvext.disk.folder import checked_folder
from kvext.errors import InputError
from kvext.generator import Generator
from kvext.model import Model
from kvext.options import MOST_NGRAM_SIZE
from kvext.params import GeneratorParams
from kvext.runtime.device_check import usable_device
from kvext.settings import parse_object
from kvext.system import allowance
from kvext.text.guided_schemas import for_guidance
from kvext.text.messages import Message


def load_model(flags: Namespace) -> Model:
    if flags.max_new_tokens is not None:
        checked_int("--max-new-tokens", flags.max_new_tokens, low=1)
    if flags.max_cache_bytes is not None:
        checked_int("--max-cache-bytes", flags.max_cache_bytes, 1, sys.maxsize)
    checked_folder(flags.cache_dir, flags.max_disk_bytes, names=("--cache-dir", "--max-disk-bytes"))
    if flags.device != "auto":
        usable_device(flags.device)  # refuse a bad device before anything is downloaded
    if flags.threads is None:
        torch.set_num_threads(allowance.threads(torch.get_num_threads()))
    else:
        torch.set_num_threads(checked_int("--threads", flags.threads, 1, 1024))
    return Model(
        _config(flags.model, flags.revision, flags.threads),
        flags.device,
        flags.dtype,
        flags.quantize,
        flags.max_cache_bytes,
        cache_dtype=flags.cache_dtype,
        cache_dir=flags.cache_dir,
        max_disk_bytes=flags.max_disk_bytes,
    )


def speculative_options(flags: Namespace, model: Model) -> dict[str, Any]:
    """Return the `speculation` argument that the flags ask for, and load any draft model."""
    if flags.ngram_size is not None:
        return {"ngram_size": checked_int("--ngram-size", flags.ngram_size, high=MOST_NGRAM_SIZE)}
    if flags.draft_model is None:
        return {}
    try:
        config = _config(flags.draft_model, None, flags.threads)
        draft = Model(
            config,
            model.core.device,
            flags.dtype,
            max_cache_bytes=flags.max_cache_bytes,
            cache_dir=flags.cache_dir,
            max_disk_bytes=flags.max_disk_bytes,
        )
    except InputError as error:
        raise InputError(f"--draft-model: {error}") from error
    return {"draft_model": draft}


def _config(source: str, revision: str | None, n_threads: int | None) -> Config:
    config = Config(source, revision=revision)
    if n_threads is not None:  # the flag overrides any number that an exported folder names
        session = {"session_options": {"intra_op_num_threads": n_threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
    return config


def search_options(flags: Namespace) -> dict[str, Any]:
    options = {
        "do_sample": True,
        "temperature": flags.temperature,
        "top_k": flags.top_k,
        "top_p": flags.top_p,
        "random_seed": flags.seed,
        "max_length": flags.max_length,
        "batch_size": flags.batch_size,
    }
    return {name: value for name, value in options.items() if value is not None}


def new_generator(model: Model, **options: Any) -> Generator:
    """Return a generator of one row, whatever the model's defaults are."""
    params = GeneratorParams(model)
    params.set_search_options(**(ONE_REPLY | {"batch_size": 1} | options))
    return Generator(model, params)


def json_schema(flags: Namespace) -> tuple[str, Any] | None:
    """Return the schema of --json-schema as the type and data of guidance, if there is one."""
    if flags.json_schema is None:
        return None
    path = checked_path("--json-schema", flags.json_schema)
    name = f"--json-schema {path}"
    return "json_schema", for_guidance(name, parse_object(path.read_bytes(), name), is_strict=False)


def named_adapters(given: list[str]) -> dict[str, str]:
    """Return the path of each --adapter NAME=PATH, by its name."""
    paths = {}
    for each in given:
        name, _, path = each.partition("=")
        if not (name and path) or name in paths:
            raise InputError(
                f"--adapter is {each!r}, but must be NAME=PATH, with a name of its own"
            )
        paths[name] = path
    return paths


def split_adapters(given: list[str]) -> tuple[str | None, dict[str, str]]:
    """Return the path of the --adapter that has no name, if any, and the others' paths by name."""
    # An existing folder is a bare path, even if its own name holds "=".
    bare = [each for each in given if "=" not in each or os.path.isdir(each)]
    if len(bare) > 1:
        raise InputError(f"--adapter has {len(bare)} paths without a name, but only one can apply")
    named = named_adapters([each for each in given if each not in bare])
    return (bare[0] if bare else None), named


def load_adapter(model: Model, path: str) -> Adapters:
    """Return adapters that hold just that one, whose name is its path."""
    adapters = Adapters(model)
    adapters.load(path, path)
    return adapters


def system_messages(flags: Namespace) -> list[Message]:
    return [] if flags.system is None else [{"role": "system", "content": flags.system}]
