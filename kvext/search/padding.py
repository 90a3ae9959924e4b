"""Splits an append into each row's padding and tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError
from kvext.nn.checkpoint import TokenIds


class Padded(NamedTuple):
    before: list[int]
    tokens: list[int]
    after: list[int]


def split_rows(tokens: NDArray[np.int32], n_rows: int, ids: TokenIds) -> list[Padded]:
    """One row is taken literally. In a batch, pad ids at a row's end are padding, and so are those
    at its start unless the pad id is also BOS."""
    if tokens.size == 0:
        raise InputError("tokens is empty, but must hold at least one id")
    if tokens.ndim > 2 or tokens.size % n_rows or (tokens.ndim == 2 and len(tokens) != n_rows):
        raise InputError(
            f"tokens has shape {list(tokens.shape)}, but must be [{n_rows}, length], "
            f"or flat and divisible into {n_rows} rows"
        )
    rows = []
    for row in tokens.reshape(n_rows, -1):
        start, end = 0, len(row)
        if n_rows > 1 and ids.pad is not None:
            real = np.flatnonzero(row != ids.pad)
            end = real[-1] + 1 if real.size else 0
            start = real[0] if real.size and ids.pad != ids.bos else 0
        rows.append(Padded(row[:start].tolist(), row[start:end].tolist(), row[end:].tolist()))
    return rows
