"""`kvext generate --input --output`"""

import itertools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kvext.adapters import Adapters
from kvext.checks import checked_path
from kvext.cli import batch_file
from kvext.cli.batch_file import Record
from kvext.cli.flags import json_schema, load_model, search_options, split_adapters, system_messages
from kvext.cli.terminal import report
from kvext.errors import InputError
from kvext.model import core_of
from kvext.scheduling.in_order import Result, outcomes_in_order
from kvext.scheduling.prompts import Terms, own_options


def run(flags: Namespace) -> int:
    source, target = checked_path("--input", flags.input), checked_path("--output", flags.output)
    if flags.resume and flags.overwrite:
        raise InputError("give either --resume or --overwrite")
    _check_files(source, target, flags.resume or flags.overwrite)
    records, n_done, n_errors = batch_file.read_records(source), 0, 0
    guidance, (adapter, paths) = json_schema(flags), split_adapters(flags.adapter)
    model, options = load_model(flags), search_options(flags)
    options |= {} if flags.batch_size is None else {"batch_size": flags.batch_size}
    options |= {"max_new_tokens": flags.max_new_tokens, "stop": flags.stop, "guidance": guidance}
    adapters = Adapters(model)
    if adapter is not None:
        paths[adapter], options["adapter"] = adapter, (adapters, adapter)
    for name, path in paths.items():
        adapters.load(path, name)
    terms = Terms.of_call(core_of(model), options)
    terms = replace(terms, system=tuple(system_messages(flags)), adds_special=True)
    total = sum(1 for _ in batch_file.read_records(source)) if source.is_file() else None
    with target.open("a+b") as file:
        batch_file.lock(file)
        if flags.resume:
            records, n_done, n_errors = batch_file.resume(file, records)
        else:
            file.truncate(0)
        waiting, ahead = itertools.tee(records)
        prompts = enumerate((_prompt(record, flags, adapters) for record in ahead), n_done)
        with tqdm(total=total, initial=n_done, unit="prompt", mininterval=1, miniters=0) as bar:
            outcomes = outcomes_in_order(terms, prompts, _speedometer(bar))
            for outcome, record in zip(outcomes, waiting, strict=True):
                batch_file.write_result(file, record, outcome)
                n_errors += not isinstance(outcome, Result)
                bar.update()
    if n_errors:
        report(f'kvext: {n_errors} of {bar.n} lines failed: see "error" in {target}')
    return int(n_errors > 0)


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
    text, messages = record.fields.get("prompt"), record.fields.get("messages")
    if messages is None and text is not None and flags.system is not None:
        return InputError('--system applies only to "messages", and this line has a "prompt"')
    if text is None and messages is not None and flags.raw:
        return InputError('--raw applies only to a "prompt", and this line has "messages"')
    return {"prompt": text, "messages": messages} | own_options(record.fields, adapters)


def _speedometer(bar: "tqdm[Any]") -> Callable[[int], None]:
    total = 0

    def count(n_new_tokens: int) -> None:
        nonlocal total
        total += n_new_tokens
        bar.set_postfix_str(f"{total / max(bar.format_dict['elapsed'], 1e-3):.0f} tokens/s", False)
        bar.update(0)

    return count
