"""A GGUF file's metadata, and where its tensors lie.

The gguf package has a reader, but it takes seconds and hundreds of megabytes for a vocabulary, and
follows a damaged length without end. This one checks each length against what is left of the file.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from kvext.checks import ceil_div
from kvext.errors import InputError, import_extra
from kvext.loading.source import GGUF_MAGIC, Source
from kvext.settings import Settings

# The format character in `struct` of each numeric type, by its number in GGUF.
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
# These limits are several times what the largest vocabularies need.
_MOST_BYTES = 128 << 20
_MOST_ITEMS = 1 << 22
_MOST_TENSORS = 1 << 18
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies, and how it is stored."""

    file: str
    kind: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    offset: int
    n_bytes: int

    def rows(self, start: int, count: int) -> "Entry":
        """Return the entry of a range along the first axis."""
        row_bytes = self.n_bytes // self.shape[0]
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            offset=self.offset + start * row_bytes,
            n_bytes=count * row_bytes,
        )


@dataclass(frozen=True)
class Header:
    """A GGUF model's metadata, and the entries of its tensors in all its files."""

    metadata: Settings
    tensors: dict[str, Entry]


def read_header(source: Source, name: str) -> Header:
    """Read a model's header. If the model is split into several files, `name` is any of them."""
    if not (match := _SPLIT.fullmatch(name)):
        names = [name]
    else:
        stem, _, count, suffix = match.groups()
        names = [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)] or [name]
    first = _read_one(source, names[0])
    n_files = first.metadata.size("split.count", 0, low=0) or 1
    if n_files != len(names):
        raise first.metadata.error(
            f"it is one of {n_files} files, so they must be named NAME-00001-of-{n_files:05}.gguf "
            f"and so on"
        )
    source.fetch(names)
    tensors = dict(first.tensors)
    for index, other in enumerate(names[1:], 1):
        part = _read_one(source, other)
        if part.metadata.size("split.no", low=0) != index or part.tensors.keys() & tensors.keys():
            raise part.metadata.error(f"it is not file {index + 1} of this model")
        tensors |= part.tensors
    return Header(first.metadata, tensors)


def _read_one(source: Source, name: str) -> Header:
    library = import_extra("gguf", "gguf")
    with source.file(name).open("rb") as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise source.damaged(name, "it does not start as a GGUF file does")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(library, _Cursor(data), name, source.described(name))
            except InputError:
                raise
            except ValueError as error:
                raise source.damaged(name, error) from error


def _parse(library: Any, cursor: "_Cursor", file: str, origin: str) -> Header:
    _, version, n_tensors, n_values = cursor.numbers("IIQQ")
    if version not in _VERSIONS:
        kind = "big-endian" if version >> 24 in _VERSIONS else f"of GGUF version {version}"
        raise InputError(f"{origin} is {kind}, but kvext reads little-endian versions 2 and 3")
    values = {cursor.text(): cursor.value() for _ in range(cursor.count(n_values))}
    metadata = Settings(values, origin)
    places = {}
    if n_tensors > _MOST_TENSORS:
        raise ValueError(f"it claims {n_tensors} tensors")
    for _ in range(n_tensors):
        name = cursor.text()
        [n_axes] = cursor.numbers("I")
        if not 0 < n_axes <= 4 or name in places:
            raise ValueError(f"the entry of the tensor {name!r:.80} is not valid")
        places[name] = cursor.numbers(f"{n_axes}QIQ")
    alignment = metadata.size("general.alignment", library.GGUF_DEFAULT_ALIGNMENT)
    start = ceil_div(cursor.at, alignment) * alignment
    tensors = {}
    for name, (*sizes, number, offset) in places.items():
        if number not in library.GGML_QUANT_SIZES:
            raise metadata.error(f"{name:.80} has the type {number}, which the gguf package lacks")
        block, block_bytes = library.GGML_QUANT_SIZES[number]
        n_bytes = math.prod(sizes) // block * block_bytes
        if not n_bytes or sizes[0] % block or offset % alignment:
            raise ValueError(f"the entry of the tensor {name!r:.80} is not valid")
        if start + offset + n_bytes > cursor.file_size:
            raise ValueError(f"{name:.80} lies past its end")
        kind = library.GGMLQuantizationType(number).name
        tensors[name] = Entry(file, kind, tuple(sizes[::-1]), start + offset, n_bytes)
    return Header(metadata, tensors)


class _Cursor:
    """Reads a header's values in order, and raises a ValueError if they pass its limits."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.at = 0
        self.file_size = len(data)
        self._end = min(len(data), _MOST_BYTES)
        self._items_left = _MOST_ITEMS

    def numbers(self, formats: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{formats}", self._take(struct.calcsize(f"<{formats}")))

    def text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def count(self, n_items: int) -> int:
        """Count that many values against the header's limit, and return the number."""
        self._items_left -= n_items
        if self._items_left < 0:
            raise ValueError(f"its header claims more than {_MOST_ITEMS} values")
        return n_items

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self._items(kind, 1)[0]
        kind, length = self.numbers("IQ")
        return self._items(kind, self.count(length))

    def _items(self, kind: int, length: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(length)]
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the type {kind}")
        return list(self.numbers(f"{length}{_NUMBERS[kind]}"))

    def _take(self, n_bytes: int) -> bytes:
        start = self.at
        self.at += n_bytes
        if self.at > self._end:
            raise ValueError(f"its header runs past byte {self._end}")
        return self._data[start : self.at]
