"""Reads a JSON Lines file of prompts, and writes a file of results that a later run can resume."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock

from kvext.cli import batch_settings
from kvext.errors import InputError
from kvext.scheduling.in_order import renamed_apart
from kvext.settings import parse_object
from kvext.text_files import read_text

# One result of each output also holds the run's settings. They are no line or file of their own, so
# that every line is a result, and so that they stay with an output that is moved.
_SETTINGS_FIELD = "kvext"
_RESULT_FIELDS = ("text", "tokens", "stop_reason", "reasoning_content", "error", _SETTINGS_FIELD)
# JSON allows these characters in a string, but some readers end a line at them, so we escape them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_BEFORE_A_KEY = re.compile(r'\s*[{,]\s*(?=")')
_BEFORE_A_VALUE = re.compile(r"\s*:\s*")
# The first line of an array of objects, or of one object that is spread over many lines.
_START_OF_A_DOCUMENT = re.compile(r"\[\s*({.*)?|{")
_MOST_LINES_BEFORE_AN_OBJECT = 100


class Record(NamedTuple):
    """One line of the input: its fields, or the reason why it has none."""

    line: int  # counted from 1
    fields: dict[str, Any]
    error: InputError | None = None
    text: str = ""


def read_records(path: Path) -> Iterator[Record]:
    """Return a record for each line that is not blank. Refuse a file of another kind at once."""
    records = _parse_lines(path)
    head = []  # the records up to the first one that looks like an object
    for record in itertools.islice(records, _MOST_LINES_BEFORE_AN_OBJECT):
        head.append(record)
        if record.text.startswith("{"):
            break
    if head and (_START_OF_A_DOCUMENT.fullmatch(head[0].text) or not head[-1].text.startswith("{")):
        raise InputError(
            f"--input must be JSON Lines in UTF-8, with one object on each line, such as "
            f'{{"prompt": "Once upon a time"}}, but {head[0].error}'
        )
    return itertools.chain(head, records)


def _parse_lines(path: Path) -> Iterator[Record]:
    """Decode and parse each line by itself, so that a bad byte spoils no other line."""
    with path.open("rb") as file:
        # A binary file ends its lines only at LF, and splitlines also ends them at a lone CR.
        lines = itertools.chain.from_iterable(map(bytes.splitlines, file))
        for number, data in enumerate(lines, 1):
            described = f"line {number} of {path}"
            text = ""
            try:
                text = read_text(data, described).strip()
                if text:
                    yield Record(number, parse_object(text, described), text=text)
            except InputError as error:
                yield Record(number, {}, error, text)


def lock(file: BinaryIO) -> None:
    """Keep other runs out of the output until it is closed, or this process dies.

    The lock is on the output itself, so it holds under every path that leads there, and there is
    no lock file to leave behind.
    """
    if not filelock.lock_descriptor(file.fileno(), blocking=False):
        raise InputError(f"another run is writing to {file.name}")


def write_result(
    file: BinaryIO, record: Record, added: dict[str, Any], settings: dict[str, Any] | None
) -> None:
    """Write one line. Give the run's `settings` if the output does not hold them yet."""
    if "error" in added:
        added = added | {"line": record.line}
    if settings:
        added = added | {_SETTINGS_FIELD: settings}
    file.write(_result_line(record, added) + b"\n")
    file.flush()


def _result_line(record: Record, added: dict[str, Any]) -> bytes:
    """Return the record's own fields as they were written, followed by the `added` ones."""
    own = renamed_apart(_values_as_written(record), _taken_names(record, "error" in added))
    return _join_object(own | _dump_values(added))


def _values_as_written(record: Record) -> dict[str, str]:
    """Return the JSON text of each value. If it were parsed and dumped, 1.10 would become 1.1."""
    if record.error:
        return {}
    scan = json.JSONDecoder().raw_decode
    values = {}
    end = 0
    while before_key := _BEFORE_A_KEY.match(record.text, end):
        key, end = scan(record.text, before_key.end())
        colon = _BEFORE_A_VALUE.match(record.text, end)
        assert colon
        _, end = scan(record.text, colon.end())
        values[key] = record.text[colon.end() : end]
    return values


def _taken_names(record: Record, is_error: bool) -> list[str]:
    """Return the names that the record's result, or its error, needs for itself."""
    names = list(_RESULT_FIELDS)
    if is_error:
        names.append("line")
    if record.fields.get("tools"):
        names.append("tool_calls")
    return names


def _dump_values(fields: dict[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items()}


def _join_object(values: dict[str, str]) -> bytes:
    """Return a JSON object on one line, from values that are JSON text already."""
    members = ", ".join(
        f"{json.dumps(name, ensure_ascii=False)}: {value}" for name, value in values.items()
    )
    text = f"{{{members}}}".translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace")  # this escapes a lone surrogate as JSON does


def resume(
    file: BinaryIO,
    records: Iterator[Record],
    settings: dict[str, Any],
    on_result: Callable[[Record, dict[str, Any]], None],
) -> tuple[Iterator[Record], bool]:
    """Check the output against the records and settings, and cut off a half-written last result.

    Call `on_result` for each result that is there. Return the records that have none yet, and
    whether the output holds settings. One that holds none is taken on trust.
    """
    n_results = n_bytes = 0
    has_settings = False
    file.seek(0)
    for number, line in enumerate(file, 1):
        if line.strip():
            record = next(records, None)
            if record and _is_half_written_result(line, record):
                records = itertools.chain([record], records)
                break
            described = f"cannot resume: line {number} of {file.name}"
            result = parse_object(line, described)
            if not (record and line.endswith(b"\n") and _is_result_of(result, record)):
                raise InputError(f"{described} is no result for the input's prompt {n_results + 1}")
            earlier = result.get(_SETTINGS_FIELD)
            if isinstance(earlier, dict):
                _check_settings(earlier, settings, file.name)
                has_settings = True
            n_results += 1
            on_result(record, result)
        n_bytes += len(line)
    file.truncate(n_bytes)
    return records, has_settings


def _check_settings(earlier: dict[str, Any], settings: dict[str, Any], name: str) -> None:
    if differences := batch_settings.differences(earlier, settings):
        raise InputError(
            f"cannot resume: {name} was written with {', and '.join(differences)}. "
            f"Give the same as then, or pass --overwrite"
        )


def _is_result_of(result: dict[str, Any], record: Record) -> bool:
    is_error = "error" in result
    if is_error and result.get("line") == record.line:
        return True  # the fields may differ, because the user may have mended that line since
    if ("line" if is_error else "stop_reason") not in result:
        return False
    expected = renamed_apart(record.fields, _taken_names(record, is_error))
    # An earlier release took fewer names, so it may have left a field under its own.
    names = zip(expected, record.fields, strict=True)
    found = {renamed: result.get(renamed, result.get(own)) for renamed, own in names}
    return _dump_values(found) == _dump_values(expected)  # as text, so that NaN equals NaN


def _is_half_written_result(line: bytes, record: Record) -> bool:
    """Return whether `line` has no end, and begins as this record's result or error would.

    Nothing else may be cut off, because the output might be another program's file.
    """
    if line.endswith(b"\n"):
        return False
    for first_added in "tokens", "error":
        opening = _result_line(record, {first_added: 0}).removesuffix(b"0}")
        if line.startswith(opening) or opening.startswith(line):
            return True
    return False
