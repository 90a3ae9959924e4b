"""Reading a JSON Lines file of prompts, and writing one of results that can be resumed."""

import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvext.errors import InputError
from kvext.source import parse_object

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


def write_result(file: BinaryIO, fields: dict[str, Any]) -> None:
    line = json.dumps(fields, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"
    file.write(line.encode(errors="backslashreplace"))  # which spells a lone surrogate as JSON does
    file.flush()


def resume(file: BinaryIO, records: Iterator[Record]) -> tuple[int, int]:
    """Take as many records as the file has results, and cut off a half-written last one.
    Returns how many results there are, and how many of them are errors."""
    n_results = n_errors = end = 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        described = f"cannot resume: line {number} of {file.name}"
        if not line.endswith(b"\n") and line.startswith(b"{"):
            break
        end += len(line)
        if not line.strip():
            continue
        result, record = parse_object(line, described), next(records, None)
        if record is None or not _answers(result, record):
            raise InputError(f"{described} is no result for the input's prompt {n_results + 1}")
        n_results, n_errors = n_results + 1, n_errors + ("error" in result)
    file.truncate(end)
    return n_results, n_errors


def _answers(result: dict[str, Any], record: Record) -> bool:
    return "error" in result or (
        "stop_reason" in result
        and all(result.get(key) == record.fields.get(key) for key in ("prompt", "messages"))
    )
