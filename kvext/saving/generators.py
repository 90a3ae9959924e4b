"""A generator's state on disk, with what ties it to its model and its parameters."""

import os
from dataclasses import asdict, replace
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.nn.adapter import Adapter
from kvext.saving import state_file
from kvext.saving.requests import Reader, Writer
from kvext.saving.state_file import Streamed
from kvext.saving.stored import StoredTensors
from kvext.search.request import Setup
from kvext.search.search import Search
from kvext.search.speculation import Speculation
from kvext.settings import Settings
from kvext.setups import grammar_for, speculation_for

_INT4_METHOD = 2  # raise it whenever int4 gives other weights, so that saved K/V is computed again


def write(file: BinaryIO, model: ModelCore, search: Search, notes: dict[str, Any]) -> None:
    """The caller holds the model."""
    state, tensors = Writer(search).snapshot()
    grammar, speculation = search.setup.grammar, search.setup.speculation
    state |= {
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        "options": asdict(search.setup.options),
        "ngram_size": speculation.ngram_size,
        "max_draft_tokens": speculation.max_draft_tokens,
        "notes": notes,
        "int4_method": _INT4_METHOD,
    }
    if adapter := search.setup.adapter:
        state["adapter"] = adapter.fingerprint
    if grammar:
        state["guidance"] = {
            "type": grammar.kind,
            "data": grammar.text,
            "enable_ff_tokens": grammar.skips_forced,
        }
    state_file.write(file, state, tensors | {"rope": Streamed.of(_first_rotation(model))})


def load(model: ModelCore, path: str | os.PathLike[str]) -> tuple[Search, Settings]:
    """The search, and the notes that were saved with it."""
    with state_file.opened(path) as (values, tensors):
        state = Settings(values, os.fspath(path))
        return _search(model, os.fspath(path), state, tensors), state.section("notes")


def _search(model: ModelCore, path: str, state: Settings, tensors: dict[str, Streamed]) -> Search:
    if state.text("fingerprint") != model.fingerprint:
        raise InputError(f"{path} was saved with another model: the weights or the config differ")
    ours, theirs = _first_rotation(model), tensors.get("rope")
    if not (
        theirs and theirs[:2] == (ours.dtype, ours.shape) and ours.allclose(theirs.whole(), 1e-4)
    ):
        raise InputError(f"{path} was saved with another model: the rope settings differ")
    if (precision := state.section("precision").values) != model.precision:
        raise InputError(
            f"{path} was saved with {_spelt(precision):.100}, "
            f"but this model was loaded with {_spelt(model.precision)}"
        )
    adapter = _adapter(model, state)
    try:
        setup = replace(_setup(model, state), adapter=adapter)
    except (TypeError, InputError) as error:
        raise InputError(f"{path} holds options that this model cannot take: {error}") from error
    with model.runtime.exclusive():
        search = Search(setup)
        is_older = state.size("int4_method", 1) != _INT4_METHOD
        is_stale = is_older and model.precision.get("quantize") == "int4"
        Reader(search, state, StoredTensors(tensors, state), is_stale).restore()
    return search


def _adapter(model: ModelCore, state: Settings) -> Adapter | None:
    if "adapter" not in state:
        return None
    named = [adapter for each in model.adapters_of.values() for adapter in each.values()]
    known = {adapter.fingerprint: adapter for adapter in (model.own_adapter, *named) if adapter}
    if state.text("adapter") not in known:
        raise state.error("it was saved with an adapter: load that into a kvext.Adapters first")
    return known[state.text("adapter")]


def _setup(model: ModelCore, state: Settings) -> Setup:
    options = model.updated(model.search_defaults, state.section("options").values)
    sizes = {key: state.size(key, low=0) for key in ("ngram_size", "max_draft_tokens")}
    guidance = state.section("guidance")
    texts = guidance.text("type", ""), guidance.text("data", "")
    grammar = grammar_for(model, *texts, guidance.flag("enable_ff_tokens", False))
    speculation = speculation_for(model, Speculation(), sizes)
    setup = Setup(model.runtime, model.token_ids, options, grammar, speculation)
    setup.check()
    return setup


def _first_rotation(model: ModelCore) -> Tensor:
    """[n_regimes, 2, n_pairs]: the cosines and sines at position 1, of each rope in turn."""
    arch, found = model.runtime.architecture, []
    regimes = [0] if arch.rope.threshold is None else [0, 1]
    for rope in arch.ropes:
        found.append(np.empty((len(regimes), 2, rope.n_pairs), np.float32))
        rope.rotate(found[-1], [1] * len(regimes), regimes)
    return torch.from_numpy(np.concatenate(found, 2))


def _spelt(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
