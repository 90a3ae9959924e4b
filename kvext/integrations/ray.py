"""Runs `Model.generate_many` over a Ray Data dataset. Ray distributes and retries the work."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kvext.adapters import Adapters
from kvext.arguments import DEFAULT_BATCH_SIZE, batch_options, check_limit_name, check_one_beam
from kvext.checks import INT32_MAX, checked_choice, checked_int, checked_type
from kvext.disk.folder import checked_folder
from kvext.errors import InputError, import_extra
from kvext.model import Model
from kvext.ops import devices
from kvext.options import Options
from kvext.scheduling.in_order import renamed_apart, results_in_order
from kvext.scheduling.records import OWN_OPTIONS, own_options, result_fields
from kvext.text.stop_strings import checked_stop

__all__ = ["generate_dataset"]

_ray = import_extra("ray", "ray")
_data = import_extra("ray.data", "ray")
_arrow = import_extra("pyarrow", "ray")
_INDEX = "__kvext_index"
_MESSAGES = "messages"
# A longer task would keep the batch fuller, but leave more to do again after a crash.
_BATCHES_IN_A_TASK = 8


def generate_dataset(
    dataset: Any,
    model_source: str | os.PathLike[str],
    prompt_column: str = "prompt",
    *,
    max_new_tokens: int = 64,
    stop: str | Iterable[str] | None = (),
    guidance: tuple[str, Any] | None = None,
    speculation: dict[str, int] | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    n_actors: int | None = None,
    n_threads: int = 1,
    device: str = "cpu",
    dtype: str = "auto",
    quantize: str | None = None,
    max_cache_bytes: int | None = None,
    revision: str | None = None,
    cache_dtype: str = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
    max_disk_bytes: int | None = None,
    **search_options: Any,
) -> Any:
    """Return the dataset with the added columns `tokens`, `text`, `stop_reason` and `error`.

    A row without a prompt may have `messages`, for the chat template. A dataset with that column
    also gains the columns `reasoning_content` and `tool_calls`.
    The input is read now, and the results are computed when they are asked for.
    A column that is named after an option sets it for each row where it is not null.
    Each actor loads one model, and takes `n_threads` CPUs and, with `device="cuda"`, a GPU.
    Without `n_actors`, Ray starts as many as the work needs and the cluster has room for.
    """
    checked_type("dataset", dataset, _data.Dataset, "a ray.data.Dataset")
    checked_type("model_source", model_source, str | os.PathLike, "a folder or a hub id")
    checked_type("revision", revision, str | None, "a string or None")
    checked_type("prompt_column", prompt_column, str, "a string")
    checked_choice("device", device, ("cpu", "cuda"))
    devices.check_quantize(quantize)
    devices.check_cache_dtype(cache_dtype)
    devices.is_reference_precision(dtype)
    folder = checked_folder(cache_dir, max_disk_bytes)
    disk = {"cache_dir": folder.path.parent, "max_disk_bytes": max_disk_bytes} if folder else {}
    n_threads = checked_int("n_threads", n_threads, low=1)
    n_actors = None if n_actors is None else checked_int("n_actors", n_actors, low=1)
    arguments = {
        "max_new_tokens": checked_int("max_new_tokens", max_new_tokens),
        "stop": checked_stop(stop),
        "guidance": guidance,
        "speculation": speculation,
        **search_options,
    }
    # The actors check the options against the model. What needs no model is refused here.
    check_limit_name(search_options)
    options = Options(INT32_MAX, batch_size=DEFAULT_BATCH_SIZE).with_search_options(search_options)
    check_one_beam(options)
    checked_type("adapters", adapters, Mapping | None, "a dict of folders by name")
    model_source = _absolute(model_source)
    task_size = _BATCHES_IN_A_TASK * options.batch_size
    return _numbered(dataset, prompt_column, task_size).map_batches(
        _Actor,
        fn_constructor_args=(
            (model_source, device, dtype, quantize, max_cache_bytes),
            {"revision": revision, "cache_dtype": cache_dtype, **disk},
            n_threads,
            {name: _absolute(path) for name, path in (adapters or {}).items()},
        ),
        fn_args=(prompt_column, arguments),
        batch_size=None,
        batch_format="pyarrow",
        compute=_data.ActorPoolStrategy(min_size=1, max_size=n_actors, initial_size=n_actors),
        num_cpus=n_threads,
        num_gpus=int(device == "cuda"),
    )


def _absolute(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return a local source's absolute path, since an actor may start in another folder."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else source


def _numbered(dataset: Any, column: str, task_size: int) -> Any:
    """Return the dataset with a column of row numbers, which choose the rows' random streams.

    All of it is read now. Once the actors hold every CPU, Ray would have none left to read with.
    """
    execution = dataset.context.execution_options
    blocks: list[Any] = []
    was_ordered = execution.preserve_order
    execution.preserve_order = True
    try:
        for table in dataset.iter_batches(batch_size=task_size, batch_format="pyarrow"):
            names = table.column_names
            if column not in names and not (column == "prompt" and _MESSAGES in names):
                raise InputError(f"prompt_column is {column!r}, but the columns are {names}")
            first = len(blocks) * task_size
            numbers = _arrow.array(range(first, first + len(table)))
            blocks.append(_ray.put(table.append_column(_INDEX, numbers)))
    finally:
        execution.preserve_order = was_ordered
    return _data.from_arrow_refs(blocks)


class _Actor:
    """Holds one model, and generates for each block of rows that Ray gives it."""

    def __init__(
        self,
        model_arguments: tuple[Any, ...],
        model_options: dict[str, Any],
        n_threads: int,
        adapters: dict[str, Any],
    ) -> None:
        torch.set_num_threads(n_threads)
        self._model = Model(*model_arguments, **model_options)
        self._adapters = Adapters(self._model)
        for name, path in adapters.items():
            self._adapters.load(path, name)

    def __call__(self, table: Any, column: str, arguments: dict[str, Any]) -> Any:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        indices = columns.pop(_INDEX).to_pylist()
        read = {column, _MESSAGES, *OWN_OPTIONS}
        rows = table.select([name for name in columns if name in read]).to_pylist()
        prompts = (_prompt(_without_nulls(row), column, self._adapters) for row in rows)
        core = self._model.core
        numbered = zip(indices, prompts, strict=True)
        results = list(results_in_order(core, batch_options(core, arguments), numbered))
        self._model.flush_cache()  # Ray kills its actors, so they have no normal exit.
        fields = list(map(result_fields, results))
        added = {
            name: _arrow.array([each.get(name) for each in fields], kind)
            for name, kind in _result_types(has_messages=_MESSAGES in columns).items()
        }
        return _arrow.table(renamed_apart(columns, added) | added)


def _prompt(row: dict[str, Any], column: str, adapters: Adapters) -> dict[str, Any] | InputError:
    """Return the row as `generate_many` takes it. A prompt goes before any messages beside it."""
    if column in row and (column != _MESSAGES or isinstance(row[column], str)):
        given = {"prompt": row.pop(column)}
    else:
        given = {"messages": row.get(_MESSAGES)}
    try:
        return given | own_options(row, adapters)
    except InputError as error:
        return error


def _without_nulls(value: Any) -> Any:
    """Drop the keys whose value is null, at every depth.

    Arrow gives each object the keys of all the others in its place. One tool would otherwise have
    every other tool's parameters.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _result_types(has_messages: bool) -> dict[str, Any]:
    """Return the type of each column that the results add."""
    string = _arrow.string()
    types = {"tokens": _arrow.list_(_arrow.int32()), "text": string, "stop_reason": string}
    if has_messages:
        function = _arrow.struct({"name": string, "arguments": string})
        call = _arrow.struct({"id": string, "type": string, "function": function})
        types |= {"reasoning_content": string, "tool_calls": _arrow.list_(call)}
    return types | {"error": string}
