"""Writes and reads a generator's state, with what ties it to its model and its options."""

import os
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from kvext.arguments import with_guidance, with_speculation
from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.nn.adapter import Adapter
from kvext.options import Options
from kvext.saving import state_file
from kvext.saving.jobs import Reader, Writer
from kvext.saving.state_file import Streamed
from kvext.saving.stored import StoredTensors
from kvext.search.search import Search
from kvext.settings import Settings

# Raise this whenever int4 rounds weights in a new way, so that saved K/V is computed again.
_INT4_METHOD = 2


def write(file: BinaryIO, search: Search, notes: dict[str, Any]) -> None:
    """Write the search, with any notes of the caller's. This must run in a transaction."""
    core = search.core
    options = search.options
    state, tensors = Writer(search).contents()
    state |= {
        "fingerprint": core.fingerprint,
        "precision": core.precision,
        "options": options.search_options(),
        "ngram_size": options.ngram_size,
        "max_draft_tokens": options.max_draft_tokens,
        "notes": notes,
        "int4_method": _INT4_METHOD,
    }
    if options.adapter:
        state["adapter"] = options.adapter.fingerprint
    if options.grammar:
        state["guidance"] = {
            "type": options.grammar.kind,
            "data": options.grammar.text,
            "enable_ff_tokens": options.grammar.skips_forced,
        }
    state_file.write(file, state, tensors | {"rope": Streamed.of(first_rotation(core))})


def load(core: ModelCore, path: str | os.PathLike[str]) -> tuple[Search, Settings]:
    """Return the saved search, and the notes that were saved with it."""
    with state_file.opened(path) as (values, tensors):
        state = Settings(values, os.fspath(path))
        _check_model(core, state, tensors.get("rope"))
        options = _options(core, state)
        has_other_int4 = state.size("int4_method", 1) != _INT4_METHOD
        is_stale = has_other_int4 and core.precision.get("quantize") == "int4"

        def restore() -> Search:
            search = Search(core, options)
            Reader(search, state, StoredTensors(tensors, state), is_stale).restore()
            return search

        return core.runtime.transactions.run(restore), state.section("notes")


def _check_model(core: ModelCore, state: Settings, rotation: Streamed | None) -> None:
    path = state.origin
    if state.text("fingerprint") != core.fingerprint:
        raise InputError(f"{path} was saved with another model: the weights or the config differ")
    ours = first_rotation(core)
    is_comparable = rotation and (rotation.dtype, rotation.shape) == (ours.dtype, ours.shape)
    if not (rotation and is_comparable and ours.allclose(rotation.whole(), 1e-4)):
        raise InputError(f"{path} was saved with another model: the rope settings differ")
    precision = state.section("precision").values
    if precision != core.precision:
        raise InputError(
            f"{path} was saved with {_as_arguments(precision):.100}, "
            f"but this model was loaded with {_as_arguments(core.precision)}"
        )


def _adapter(core: ModelCore, state: Settings) -> Adapter | None:
    if "adapter" not in state:
        return None
    named = [adapter for each in core.adapters_of.values() for adapter in each.values()]
    known = {each.fingerprint: each for each in (core.defaults.adapter, *named) if each}
    if state.text("adapter") not in known:
        raise state.error("it was saved with an adapter: load that into a kvext.Adapters first")
    return known[state.text("adapter")]


def _options(core: ModelCore, state: Settings) -> Options:
    options = replace(core.defaults, adapter=_adapter(core, state))
    try:
        options = core.with_search_options(options, state.section("options").values)
        guidance = state.section("guidance")
        kind = guidance.text("type", "")
        skips_forced = guidance.flag("enable_ff_tokens", False)
        options = with_guidance(core, options, kind, guidance.text("data", ""), skips_forced)
        sizes = {key: state.size(key, low=0) for key in ("ngram_size", "max_draft_tokens")}
        options = with_speculation(core, options, sizes)
        options.check_together()
    except (TypeError, InputError) as error:
        raise InputError(
            f"{state.origin} holds options that this model cannot take: {error}"
        ) from error
    return options


def first_rotation(core: ModelCore) -> Tensor:
    """Return the cosines and sines at position 1 of all ropes: [n_regimes, 2, n_pairs in all]."""
    arch = core.runtime.architecture
    regimes = [0] if arch.rope.threshold is None else [0, 1]
    rotations = []
    for rope in arch.ropes:
        rotation = np.empty((len(regimes), 2, rope.n_pairs), np.float32)
        rope.rotate(rotation, [1] * len(regimes), regimes)
        rotations.append(rotation)
    return torch.from_numpy(np.concatenate(rotations, 2))


def _as_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
