"""Reading a JSON Lines file of prompts, and writing one of results that can be resumed."""

import fcntl
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvext.errors import InputError
from kvext.scheduling.in_order import Outcome, Result, clear_of
from kvext.settings import parse_object

_RESULT_FIELDS = ("text", "tokens", "stop_reason", "error")
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    error: InputError | None = None


def read_records(path: Path) -> Iterator[Record]:
    """One for each line that is not blank."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix("\ufeff").strip():  # joined files have more than one mark
                try:
                    yield Record(number, _parse(text))
                except InputError as error:
                    yield Record(number, {}, error)


def _parse(text: str) -> dict[str, Any]:
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise InputError("the line is not UTF-8: save the file as UTF-8")
    return parse_object(text, "the line")


def lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing to {file.name}") from None


def write_result(file: BinaryIO, record: Record, outcome: Outcome) -> None:
    if isinstance(outcome, Result):
        fields = _own_fields(record, is_error=False) | outcome.as_fields()
    else:
        fields = _own_fields(record, is_error=True) | {"error": str(outcome), "line": record.line}
    file.write(_encoded(fields) + b"\n")
    file.flush()


def _own_fields(record: Record, is_error: bool) -> dict[str, Any]:
    return clear_of(record.fields, [*_RESULT_FIELDS, "line"] if is_error else _RESULT_FIELDS)


def _encoded(fields: dict[str, Any]) -> bytes:
    text = json.dumps(fields, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does


def resume(file: BinaryIO, records: Iterator[Record]) -> tuple[Iterator[Record], int, int]:
    """Match the file's results to the records, and cut off a half-written last one. Returns the
    records that are left, how many results there are, and how many of those are errors."""
    n_results = n_errors = end = 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        if line.strip():
            record, described = next(records, None), f"cannot resume: line {number} of {file.name}"
            if record and _begins_result(line, record):
                records = itertools.chain([record], records)
                break
            result = parse_object(line, described)
            if not (record and line.endswith(b"\n") and _answers(result, record)):
                raise InputError(f"{described} is no result for the input's prompt {n_results + 1}")
            n_results, n_errors = n_results + 1, n_errors + ("error" in result)
        end += len(line)
    file.truncate(end)
    return records, n_results, n_errors


def _answers(result: dict[str, Any], record: Record) -> bool:
    is_error = "error" in result
    if is_error and result.get("line") == record.line:  # which may have been mended since
        return True
    own = _own_fields(record, is_error)
    kept = {name: result.get(name) for name in own}
    return ("line" if is_error else "stop_reason") in result and _encoded(kept) == _encoded(own)


def _begins_result(part: bytes, record: Record) -> bool:
    """Only what we would have written ourselves may be cut off."""
    openings = (
        _encoded(_own_fields(record, name == "error") | {name: 0}).removesuffix(b"0}")
        for name in ("tokens", "error")
    )
    return not part.endswith(b"\n") and any(
        part.startswith(opening) or opening.startswith(part) for opening in openings
    )
