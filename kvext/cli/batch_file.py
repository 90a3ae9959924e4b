"""Reading a JSON Lines file of prompts, and writing one of results that can be resumed."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvext.errors import InputError
from kvext.scheduling.in_order import Outcome, Result, clear_of
from kvext.settings import parse_object
from kvext.system import files

_RESULT_FIELDS = ("text", "tokens", "stop_reason", "error")
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_BEFORE_A_KEY, _BEFORE_A_VALUE = re.compile(r'\s*[{,]\s*(?=")'), re.compile(r"\s*:\s*")
# An array of objects, or an object that is spread over lines.
_ONE_DOCUMENT = re.compile(r"\[\s*({.*)?|{")
_MOST_STRAY_LINES = 100  # before the first object


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    error: InputError | None = None
    text: str = ""


def read_records(path: Path) -> Iterator[Record]:
    """One for each line that is not blank. A file of another kind is refused at once."""
    lines, stray = _lines(path), []
    for line in itertools.islice(lines, _MOST_STRAY_LINES):
        stray.append(line)
        if line[1].startswith("{"):
            break
    if stray and (_ONE_DOCUMENT.fullmatch(stray[0][1]) or not stray[-1][1].startswith("{")):
        raise InputError(
            f"--input is {path}, but must be JSON Lines in UTF-8: "
            f'one object on each line, such as {{"prompt": "Once upon a time"}}'
        )
    return itertools.starmap(_record, itertools.chain(stray, lines))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix("\ufeff").strip():  # joined files have more than one mark
                yield number, text


def _record(number: int, text: str) -> Record:
    try:
        return Record(number, _parse(text), text=text)
    except InputError as error:
        return Record(number, {}, error)


def _parse(text: str) -> dict[str, Any]:
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise InputError("the line is not UTF-8: save the file as UTF-8")
    return parse_object(text, "the line")


def _as_written(text: str) -> dict[str, str]:
    """Each value of an object that has been parsed. Read and written again, 1.10 would be 1.1."""
    found, end, scan = {}, 0, json.JSONDecoder().raw_decode
    while before := _BEFORE_A_KEY.match(text, end):
        key, end = scan(text, before.end())
        colon = _BEFORE_A_VALUE.match(text, end)
        assert colon
        end = scan(text, colon.end())[1]
        found[key] = text[colon.end() : end]
    return found


def lock(file: BinaryIO) -> None:
    try:
        files.lock(file)
    except BlockingIOError:
        raise InputError(f"another run is writing to {file.name}") from None


def write_result(file: BinaryIO, record: Record, outcome: Outcome) -> None:
    if isinstance(outcome, Result):
        added = outcome.as_fields()
    else:
        added = {"error": str(outcome), "line": record.line}
    file.write(_encoded(added, _own(_as_written(record.text), "error" in added)) + b"\n")
    file.flush()


def _own(fields: dict[str, Any], is_error: bool) -> dict[str, Any]:
    return clear_of(fields, [*_RESULT_FIELDS, "line"] if is_error else _RESULT_FIELDS)


def _encoded(fields: dict[str, Any], written: dict[str, str] | None = None) -> bytes:
    """The `written` come first, with values that are JSON already."""
    dump = json.JSONEncoder(ensure_ascii=False).encode
    values = (written or {}) | {name: dump(value) for name, value in fields.items()}
    members = ", ".join(f"{dump(name)}: {value}" for name, value in values.items())
    text = f"{{{members}}}".translate(_LINE_BREAKS)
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
    own = _own(record.fields, is_error)
    kept = {name: result.get(name) for name in own}
    return ("line" if is_error else "stop_reason") in result and _encoded(kept) == _encoded(own)


def _begins_result(part: bytes, record: Record) -> bool:
    """Only what we would have written ourselves may be cut off. Earlier releases spelt the input's
    values anew."""
    openings = (
        line.removesuffix(b"0}")
        for name in ("tokens", "error")
        for line in (
            _encoded({name: 0}, _own(_as_written(record.text), name == "error")),
            _encoded(_own(record.fields, name == "error") | {name: 0}),
        )
    )
    return not part.endswith(b"\n") and any(
        part.startswith(opening) or opening.startswith(part) for opening in openings
    )
