"""Splits a batch of appended ids into each row's padding and real tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError
from kvext.text.token_ids import TokenIds


class Padded(NamedTuple):
    """Holds one row's real tokens, and the padding on either side of them."""

    before: list[int]
    tokens: list[int]
    after: list[int]


def split_padding(
    tokens: NDArray[np.int32], n_rows: int, ids: TokenIds, is_first: bool = True
) -> list[Padded]:
    """Return each row's part of an append. A single row is taken literally.

    In a batch, the pad ids at a row's end are padding. So are those at its start, unless the pad
    id is also BOS. After the first append, pad ids that every row begins with are real tokens,
    because a model whose pad id is EOS closes a turn that way.
    """
    if tokens.size == 0:
        raise InputError("tokens is empty, but must hold at least one id")
    if tokens.ndim > 2 or tokens.size % n_rows or (tokens.ndim == 2 and len(tokens) != n_rows):
        raise InputError(
            f"tokens has shape {list(tokens.shape)}, but must be [{n_rows}, length], "
            f"or flat and divisible into {n_rows} rows"
        )
    table = tokens.reshape(n_rows, -1)
    if n_rows == 1 or ids.pad is None:
        return [Padded([], row, []) for row in table.tolist()]
    is_real = table != ids.pad
    n_leading = np.where(is_real.any(1), is_real.argmax(1), table.shape[1])
    n_common = 0 if is_first else int(n_leading.min())
    rows = []
    for row, real, n_pads in zip(table.tolist(), is_real, n_leading, strict=True):
        end = len(row) - real[::-1].argmax() if real.any() else n_common
        start = n_pads - n_common if real.any() and ids.pad != ids.bos else 0
        rows.append(Padded(row[:start], row[start:end], row[end:]))
    return rows
