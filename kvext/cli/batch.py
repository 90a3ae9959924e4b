"""`kvext generate --input --output`: answers a file of prompts, and can resume after a stop."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kvext.adapters import Adapters
from kvext.arguments import batch_options
from kvext.checks import checked_path
from kvext.cli import batch_file, batch_settings
from kvext.cli.batch_file import Record
from kvext.cli.flags import (
    json_schema,
    load_model,
    search_options,
    speculative_options,
    split_adapters,
    system_messages,
)
from kvext.cli.replies import is_whole_json
from kvext.cli.terminal import report
from kvext.errors import InputError
from kvext.model import Model
from kvext.options import Options
from kvext.scheduling.in_order import results_in_order
from kvext.scheduling.records import own_options, result_fields


@dataclass
class _Tally:
    """Counts an output's lines by how they ended, those of earlier runs too."""

    has_schema: bool  # whether --json-schema is given
    n_lines: int = 0
    n_errors: int = 0
    n_cut: int = 0
    n_cut_in_json: int = 0
    n_stopped_in_json: int = 0  # documents that a stop string cut short

    def add(self, record: Record, result: dict[str, Any]) -> None:
        self.n_lines += 1
        if "error" in result:
            self.n_errors += 1
        elif result["stop_reason"] == "length":
            self.n_cut += 1
            self.n_cut_in_json += self._asks_for_json(record.fields)
        elif result["stop_reason"] == "stop" and self._asks_for_json(record.fields):
            self.n_stopped_in_json += not is_whole_json(result.get("text") or "")

    def report(self, target: Path) -> int:
        """Say what went wrong, if anything, and return the exit status."""
        if self.n_cut:
            in_json = f", {self.n_cut_in_json} of them under a schema" if self.n_cut_in_json else ""
            report(
                f"kvext: {self.n_cut} of {self.n_lines} replies were cut short by a limit on "
                f'their length{in_json}: see "stop_reason" in {target}'
            )
        if self.n_stopped_in_json:
            report(
                f"kvext: {self.n_stopped_in_json} of {self.n_lines} replies were cut short by a "
                f'stop string, under a schema: see "stop_reason" in {target}'
            )
        if self.n_errors:
            report(
                f'kvext: {self.n_errors} of {self.n_lines} lines failed: see "error" in {target}'
            )
        return int(bool(self.n_errors or self.n_cut_in_json or self.n_stopped_in_json))

    def _asks_for_json(self, fields: dict[str, Any]) -> bool:
        match fields:
            case {"tool_choice": "required" | dict()}:
                return True
            case {"response_format": {"type": kind}}:
                return bool(kind != "text")
            case {"guidance": [kind, _]}:
                return bool(kind == "json_schema")
        return self.has_schema


def run(flags: Namespace) -> int:
    source = checked_path("--input", flags.input)
    target = checked_path("--output", flags.output)
    if flags.resume and flags.overwrite:
        raise InputError("give either --resume or --overwrite")
    _check_files(source, target, flags.resume or flags.overwrite)
    records = batch_file.read_records(source)
    model, adapters, options = _load(flags)
    total = sum(1 for _ in batch_file.read_records(source)) if source.is_file() else None
    settings = batch_settings.of_run(flags, model.core, adapters, options)
    has_settings = False
    tally = _Tally(has_schema=options.grammar is not None)
    with target.open("a+b") as file:
        batch_file.lock(file)
        if flags.resume:
            records, has_settings = batch_file.resume(file, records, settings, tally.add)
        else:
            file.truncate(0)
        n_done = tally.n_lines
        # The scheduler reads ahead of the results, so each side needs its own iterator.
        to_write, to_run = itertools.tee(records)
        prompts = enumerate((_prompt(record, flags, adapters) for record in to_run), n_done)
        with tqdm(total=total, initial=n_done, unit="prompt", mininterval=1, miniters=0) as bar:
            system = system_messages(flags)
            results = results_in_order(model.core, options, prompts, system, _speedometer(bar))
            for result, record in zip(results, to_write, strict=True):
                added = result_fields(result)
                batch_file.write_result(file, record, added, None if has_settings else settings)
                has_settings = True
                tally.add(record, added)
                bar.update()
    return tally.report(target)


def _load(flags: Namespace) -> tuple[Model, Adapters, Options]:
    """Return the model, the adapters that lines may name, and the options for all lines."""
    arguments = search_options(flags)
    arguments["max_new_tokens"] = flags.max_new_tokens
    arguments["stop"] = flags.stop
    arguments["guidance"] = json_schema(flags)
    default_adapter, paths = split_adapters(flags.adapter)
    model = load_model(flags)
    arguments["speculation"] = speculative_options(flags, model)
    adapters = Adapters(model)
    if default_adapter is not None:
        paths[default_adapter] = default_adapter
        arguments["adapter"] = adapters, default_adapter
    for name, path in paths.items():
        adapters.load(path, name)
    return model, adapters, batch_options(model.core, arguments)


def _check_files(source: Path, target: Path, may_exist: bool) -> None:
    if not source.exists() or source.is_dir():
        raise InputError(f"--input is {source}, but there is no such file")
    if not target.parent.is_dir():
        raise InputError(f"--output is {target}, but there is no folder {target.parent}")
    if target.exists():
        if not target.is_file():
            raise InputError(f"--output is {target}, but must be a regular file")
        if target.samefile(source):
            raise InputError(f"--output is {target}, but must be a file other than --input")
        if not may_exist:
            raise InputError(f"{target} exists: pass --resume to finish it, or --overwrite")


def _prompt(record: Record, flags: Namespace, adapters: Adapters) -> dict[str, Any] | InputError:
    if record.error:
        return record.error
    text = record.fields.get("prompt")
    messages = record.fields.get("messages")
    if messages is None and text is not None and flags.system is not None:
        return InputError('--system applies only to "messages", and this line has a "prompt"')
    if text is None and messages is not None and flags.raw:
        return InputError('--raw applies only to a "prompt", and this line has "messages"')
    try:
        return {"prompt": text, "messages": messages} | own_options(record.fields, adapters)
    except InputError as error:
        return error


def _speedometer(bar: "tqdm[Any]") -> Callable[[int], None]:
    total = 0

    def count(n_new_tokens: int) -> None:
        nonlocal total
        total += n_new_tokens
        bar.set_postfix_str(f"{total / max(bar.format_dict['elapsed'], 1e-3):.0f} tokens/s", False)
        bar.update(0)

    return count
