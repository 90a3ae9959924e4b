"""Turns rows of several queries into the arrays that the attention kernel takes for each query."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvext.checks import ceil_div
from kvext.errors import InputError
from kvext.ops.arguments import check_shape, check_type
from kvext.ops.backend import SEEN_BITS


class Queries(NamedTuple):
    """Each query's row and keys, as the kernel takes them."""

    # None means that query i is in row i. A row of -1 gives NaN, as bad input does on CUDA.
    rows: Tensor | None
    kv_starts: Tensor | None
    # kv_lens, kv_ends, seen and seen_starts, as in `StepIndices`
    keys: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def queries_of(
    n_tokens: int,
    q_starts: Tensor,
    kv_starts: Tensor | None,
    kv_lens: Tensor,
    mask: Tensor | None,
    capacity: int,
) -> Queries:
    """Spread each row's int32 indices over its queries, without waiting for a GPU.

    `capacity` is the number of keys that a row of the page table has room for.
    """
    device = kv_lens.device
    n_rows = len(kv_lens)
    check_shape("q_starts", q_starts, {"n_rows + 1": n_rows + 1}, device)
    if kv_starts is not None:
        check_shape("kv_starts", kv_starts, {"n_rows": n_rows}, device)
    if n_tokens and not n_rows:
        raise InputError(f"q has {n_tokens} tokens, but page_table has no rows")
    counts = q_starts.diff()
    if kv_lens.is_cpu:
        _check_rows(n_tokens, q_starts, kv_lens, capacity)
    if mask is not None:
        _check_mask(mask, n_tokens, counts)
    if kv_lens.is_cpu:
        return _on_host(q_starts, kv_starts, kv_lens, mask)

    tokens = torch.arange(n_tokens, dtype=torch.int32, device=device)
    rows = torch.searchsorted(q_starts[1:-1].contiguous(), tokens, right=True, out_int32=True)
    # Adding this to an index into q gives the index of that token's key in its row.
    to_key = (kv_lens - q_starts[1:])[rows]
    own_lens = tokens + 1 + to_key
    starts = None if kv_starts is None else kv_starts[rows]
    if mask is None:
        queries = Queries(rows, starts, (own_lens, None, None, None))
    else:
        firsts = q_starts[rows]
        words, n_columns = _packed(mask)
        # A query's keys end after the last that it sees, so the kernel skips the rest. The ends
        # are made to ascend, because only then can neighbouring queries share a tile.
        ends = (firsts + n_columns).clamp(tokens + 1, q_starts[1:][rows]).cummax(0).values
        queries = Queries(rows, starts, (own_lens, ends + to_key, words, firsts + to_key))
    is_sound = (q_starts[0] == 0) & (q_starts[-1] == n_tokens)
    is_sound &= (q_starts[:-1] <= q_starts[1:]).all()
    if mask is not None:
        is_sound &= pad(counts, (0, 1)).max() == mask.shape[1]
    is_usable = is_sound & (counts <= kv_lens) & (kv_lens.long() <= capacity)
    return queries._replace(rows=rows.masked_fill(~is_usable[rows], -1))


def _on_host(
    q_starts: Tensor, kv_starts: Tensor | None, kv_lens: Tensor, mask: Tensor | None
) -> Queries:
    """Return the result of `queries_of` for CPU tensors that it has already checked.

    This uses NumPy, because torch's many small calls would take as long as the attention kernel.
    """

    def as_tensor(values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.int32))

    edges = q_starts.numpy()
    rows = np.repeat(np.arange(len(kv_lens)), edges[1:] - edges[:-1])
    next_tokens = np.arange(1, len(rows) + 1)
    to_key = (kv_lens.numpy() - edges[1:])[rows]
    own_lens = as_tensor(next_tokens + to_key)
    starts = None if kv_starts is None else as_tensor(kv_starts.numpy()[rows])
    if mask is None:
        return Queries(as_tensor(rows), starts, (own_lens, None, None, None))
    n_bits = max(1, ceil_div(mask.shape[1], SEEN_BITS)) * SEEN_BITS
    bits = np.zeros((len(rows), n_bits), bool)
    bits[:, : mask.shape[1]] = mask.numpy()
    words = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
    n_columns = (n_bits - bits[:, ::-1].argmax(1)) * bits.any(1)
    firsts = edges[rows]
    ends = np.minimum(np.maximum(firsts + n_columns, next_tokens), edges[1:][rows])
    ends = np.maximum.accumulate(ends)
    keys = own_lens, as_tensor(ends + to_key), as_tensor(words), as_tensor(firsts + to_key)
    return Queries(as_tensor(rows), starts, keys)


def _check_rows(n_tokens: int, q_starts: Tensor, kv_lens: Tensor, capacity: int) -> None:
    starts = q_starts.tolist()
    if starts[0] != 0:
        raise InputError(f"q_starts[0] is {starts[0]}, but must be 0")
    if starts[-1] != n_tokens:
        raise InputError(
            f"q_starts[{len(starts) - 1}] is {starts[-1]}, but must be the {n_tokens} tokens of q"
        )
    for row, length in enumerate(kv_lens.tolist()):
        if not starts[row] <= starts[row + 1] <= n_tokens:
            raise InputError(
                f"q_starts[{row + 1}] is {starts[row + 1]}, "
                f"but must be from the {starts[row]} before it to the {n_tokens} tokens of q"
            )
        if not (count := starts[row + 1] - starts[row]) <= length <= capacity:
            raise InputError(
                f"kv_lens[{row}] is {length}, but must be from the row's {count} queries "
                f"to the {capacity} tokens that a row of page_table holds"
            )


def _check_mask(mask: Tensor, n_tokens: int, counts: Tensor) -> None:
    check_type("mask", mask, torch.bool)
    most = max(counts.tolist(), default=0) if counts.is_cpu else None
    check_shape("mask", mask, {"n_tokens": n_tokens, "most queries in a row": most}, counts.device)
    # On CUDA, only what the shapes alone rule out can raise.
    if not mask.shape[1] <= n_tokens <= mask.shape[1] * len(counts):
        raise InputError(
            f"mask has shape {list(mask.shape)}, but must be [n_tokens, most queries in a row] "
            f"for {n_tokens} tokens in {len(counts)} rows"
        )


def _packed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row of a bool mask as int32 words of bits, and its length up to its last True."""
    n_bits = max(1, ceil_div(mask.shape[1], SEEN_BITS)) * SEEN_BITS
    bits = pad(mask, (0, n_bits - mask.shape[1])).int()
    columns = torch.arange(n_bits, dtype=torch.int32, device=mask.device)
    words = (bits << columns % SEEN_BITS).unflatten(1, (-1, SEEN_BITS)).sum(2, dtype=torch.int32)
    return words.contiguous(), (bits * (columns + 1)).amax(1)
