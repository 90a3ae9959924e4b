"""Checks of arguments. Each names the argument, the value and the limit."""

import contextlib
import math
import numbers
import operator
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError, shown

INT32_MAX = 2**31 - 1
_LONGEST_RANGE = 1 << 24


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide, and round the result up."""
    return -(-numerator // denominator)


def checked_type(name: str, value: object, kind: type | UnionType, described: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {described}, not {type(value).__name__}")


def checked_int(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except (TypeError, RuntimeError):  # an array or a tensor has __index__, which may raise
        kind = type(value).__name__
        raise TypeError(f"{name} must be an integer, not {kind} ({shown(value)})") from None
    if not low <= number <= high:
        raise InputError(f"{name} is {shown(number)}, but must be from {low} to {high}")
    return number


def checked_whole(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    """Check an integer that may be given as a float, since `get_search_options` returns floats."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        if not float(value).is_integer():
            raise InputError(f"{name} is {value}, but must be a whole number")
        value = int(float(value))
    return checked_int(name, value, low, high)


def checked_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} ({shown(value)})")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InputError(f"{name} is {shown(value)}, but must be finite")
    if not low <= number <= high:
        limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} is {value}, but must be {limit}")
    return number


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def checked_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    checked_type(name, value, str, "a string")
    if value not in choices:
        raise InputError(f"{name} is {shown(value)}, but must be {' or '.join(map(repr, choices))}")
    return str(value)


def checked_text(name: str, text: str) -> str:
    checked_type(name, text, str, "a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} has a lone surrogate at index {error.start}") from None
    return text


def checked_items(name: str, value: Any, described: str) -> Iterator[Any]:
    """Return an iterator over a collection. Refuse text and mappings, which are mistakes here."""
    if not isinstance(value, str | bytes | Mapping):
        with contextlib.suppress(TypeError):
            items: Iterator[Any] = iter(value)
            return items
    raise TypeError(f"{name} must be {described}, not {type(value).__name__}")


def checked_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {type(value).__name__}")
    # U+DC80 to U+DCFF are allowed: Python uses them for the bytes of a name that are not UTF-8.
    if not re.fullmatch("[^\0\ud800-\udc7f\udd00-\udfff]+", os.fspath(value)):
        raise InputError(f"{name} is {shown(value)}, which can be no file's name")
    return Path(os.path.expanduser(value))


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Convert a list, tuple, scalar, array or torch tensor to an array, which may share memory."""
    if isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise InputError(f"{name} is {shown(value)}, but may hold at most {_LONGEST_RANGE} values")
    if hasattr(value, "detach"):
        if value.is_meta or value.is_sparse:
            raise TypeError(f"{name} must be a dense tensor with data, not a meta or sparse one")
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length: pad them") from error


def checked_ids(name: str, value: Any, vocab_size: int, lowest: int = 0) -> NDArray[np.int32]:
    """Return a copy of `value` as token ids, in its own shape."""
    ids = as_array(name, value)
    # NumPy holds integers past 64 bits as objects.
    is_huge = ids.dtype == object and all(isinstance(token, int) for token in ids.flat)
    if ids.size and ids.dtype.kind not in "iu" and not is_huge:
        found = "text: encode it first" if ids.dtype.kind in "US" else ids.dtype
        raise TypeError(f"{name} must be integer token ids, not {found}")
    outside = np.flatnonzero((ids < lowest) | (ids >= vocab_size))
    if outside.size:
        limit = "ids run" if vocab_size == INT32_MAX else "the vocabulary runs"
        raise InputError(
            f"{name} holds the id {shown(int(ids.flat[outside[0]]))} at index {outside[0]}, "
            f"but {limit} from 0 to {vocab_size - 1}"
        )
    return ids.astype(np.int32)


def checked_row_of_ids(name: str, value: Any, vocab_size: int, lowest: int = 0) -> list[int]:
    ids = checked_ids(name, value, vocab_size, lowest)
    if sum(size > 1 for size in ids.shape) > 1:
        raise InputError(f"{name} has shape {list(ids.shape)}, but must be one row")
    return list(ids.ravel().tolist())


def checked_index(name: str, value: Any, length: int) -> NDArray[np.int64]:
    """Return a copy of `value` as a 1-D index into `length` entries."""
    index = as_array(name, value)
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers of up to 64 bits, not {index.dtype}")
    if index.ndim != 1:
        raise InputError(f"{name} has shape {list(index.shape)}, but must be 1-D")
    outside = np.flatnonzero((index < 0) | (index >= length))
    if outside.size:
        raise InputError(
            f"{name}[{outside[0]}] is {index[outside[0]]}, but must be at least 0 "
            f"and under the length, which is {length}"
        )
    return index.astype(np.int64)


def checked_ascending(name: str, value: Any, length: int) -> list[int]:
    index = checked_index(name, value, length)
    falls = np.flatnonzero(np.diff(index) <= 0) + 1
    if falls.size:
        raise InputError(
            f"{name}[{falls[0]}] is {index[falls[0]]}, but indices must ascend, "
            f"and the one before it is {index[falls[0] - 1]}"
        )
    return list(index.tolist())


def checked_floats(name: str, value: Any) -> NDArray[np.float32]:
    """Return a copy of `value` as float32, in its own shape."""
    array = as_array(name, value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be an array of numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")
