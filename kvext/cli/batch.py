"""`kvext generate --input --output`"""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kvext.cli import batch_file
from kvext.cli.batch_file import Record
from kvext.cli.flags import load_model, search_options, system_messages
from kvext.cli.prompts import Message, checked_messages, encode_chat
from kvext.cli.terminal import report
from kvext.errors import InputError, checked_path
from kvext.model import Model
from kvext.search.continuous import Request, Result
from kvext.tokenizer import Tokenizer


def run(flags: Namespace) -> int:
    source, target = checked_path("--input", flags.input), checked_path("--output", flags.output)
    if flags.resume and flags.overwrite:
        raise InputError("give either --resume or --overwrite")
    _check_files(source, target, flags.resume or flags.overwrite)
    model, options = load_model(flags), search_options(flags)
    options |= {} if flags.batch_size is None else {"batch_size": flags.batch_size}
    batch = model._continuous_batch(flags.stop, options)
    encode = partial(_encode, model, Tokenizer(model), system_messages(flags), flags.raw)
    records, n_done, n_errors = batch_file.read_records(source), 0, 0
    total = sum(1 for _ in batch_file.read_records(source)) if source.is_file() else None
    with target.open("a+b") as file:
        batch_file.lock(file)
        if flags.resume:
            records, n_done, n_errors = batch_file.resume(file, records)
        else:
            file.truncate(0)
        waiting, ahead = itertools.tee(records)
        outcomes = batch.run(_requests(ahead, encode, flags.max_new_tokens, n_done))
        with tqdm(total=total, initial=n_done, unit="prompt", mininterval=1, miniters=0) as bar:
            batch.on_step = _speedometer(bar)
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


def _encode(
    model: Model, tokenizer: Tokenizer, system: list[Message], raw: bool, fields: dict[str, Any]
) -> list[int]:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if (prompt is None) == (messages is None):
        raise InputError('the line must hold either "prompt" or "messages"')
    if prompt is not None:
        if system:
            raise InputError('--system applies only to "messages", and this line has a "prompt"')
        return model._prompt_ids(prompt, add_special=True)
    if raw:
        raise InputError('--raw applies only to a "prompt", and this line has "messages"')
    if not (messages := checked_messages(messages)):
        raise InputError("messages is empty")
    if not tokenizer._templates:
        raise InputError('this model has no chat template: give a "prompt"')
    model._check_prompt_size("".join(message["content"] for message in messages))
    return encode_chat(
        tokenizer, messages if messages[0]["role"] == "system" else system + messages
    )


def _requests(
    records: Iterator[Record],
    encode: Callable[[dict[str, Any]], list[int]],
    max_new_tokens: int,
    first_index: int,
) -> Iterator[Request | Exception]:
    for index, record in enumerate(records, first_index):
        try:
            yield record.error or Request(encode(record.fields), max_new_tokens, index)
        except (InputError, TypeError) as error:
            yield error


def _speedometer(bar: "tqdm[Any]") -> Callable[[int], None]:
    total = 0

    def count(n_new_tokens: int) -> None:
        nonlocal total
        total += n_new_tokens
        bar.set_postfix_str(f"{total / max(bar.format_dict['elapsed'], 1e-3):.0f} tokens/s", False)
        bar.update(0)

    return count
