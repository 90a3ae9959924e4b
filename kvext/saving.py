"""A generator's state on disk, with what ties it to its model and its parameters."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvext import state_file
from kvext.errors import InputError
from kvext.model import Model
from kvext.nn.settings import Settings
from kvext.params import GeneratorParams
from kvext.search.search import Search
from kvext.search.snapshots import Reader, Writer

Snapshot = tuple[dict[str, Any], dict[str, Tensor]]


def snapshot(model: Model, search: Search) -> Snapshot:
    state, tensors = Writer(search).snapshot()
    grammar, speculation = search.setup.grammar, search.setup.speculation
    state |= {
        "fingerprint": model._fingerprint,
        "precision": model._precision,
        "options": asdict(search.setup.options),
        "ngram_size": speculation.ngram_size,
        "max_draft_tokens": speculation.max_draft_tokens,
    }
    if grammar:
        state["guidance"] = {
            "type": grammar.kind,
            "data": grammar.text,
            "enable_ff_tokens": grammar.skips_forced,
        }
    return state, tensors | {"rope": _first_rotation(model)}


def load(model: Model, path: str | os.PathLike[str]) -> tuple[Search, Settings]:
    """The search, and the notes that were saved with it."""
    values, tensors = state_file.read(path)
    state = Settings(values, os.fspath(path))
    if state.text("fingerprint") != model._fingerprint:
        raise InputError(f"{path} was saved with another model: the weights or the config differ")
    ours, theirs = _first_rotation(model), tensors.get("rope", torch.empty(0))
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not ours.allclose(theirs, 1e-4):
        raise InputError(f"{path} was saved with another model: the rope settings differ")
    if (precision := state.section("precision").values) != model._precision:
        raise InputError(
            f"{path} was saved with {_spelt(precision):.100}, "
            f"but this model was loaded with {_spelt(model._precision)}"
        )
    try:
        setup = _params(model, state)._setup(model)
    except (TypeError, InputError) as error:
        raise InputError(f"{path} holds options that this model cannot take: {error}") from error
    with model._runtime.exclusive():
        search = Search(setup)
        Reader(search, state, tensors).restore()
    return search, state.section("notes")


def _params(model: Model, state: Settings) -> GeneratorParams:
    params, guidance = GeneratorParams(model), state.section("guidance")
    params.set_search_options(**state.section("options").values)
    params.set_speculative_options(
        **{key: state.size(key, low=0) for key in ("ngram_size", "max_draft_tokens")}
    )
    params.set_guidance(
        guidance.text("type", ""),
        guidance.text("data", ""),
        guidance.flag("enable_ff_tokens", False),
    )
    return params


def _first_rotation(model: Model) -> Tensor:
    """[n_regimes, 2, n_pairs]: the cosines and sines at position 1."""
    rope = model._runtime.architecture.rope
    regimes = [0] if rope.threshold is None else [0, 1]
    rotation = np.empty((len(regimes), 2, rope.n_pairs), np.float32)
    rope.rotate(rotation, [1] * len(regimes), regimes)
    return torch.from_numpy(rotation)


def _spelt(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
