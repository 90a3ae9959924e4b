"""Logits that stay on their device until their values are needed."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Logits = NDArray[np.float32]


class RowLogits:
    """[vocab_size]. A greedy step on a GPU reads only `best`."""

    def __init__(self, values: Tensor | Logits, best: int | None = None) -> None:
        self._values = values
        self.best = best  # the highest one's id, if that is known and finite

    @cached_property
    def values(self) -> Logits:
        return self._values.cpu().numpy() if isinstance(self._values, Tensor) else self._values


def split_rows(logits: Tensor, finds_best: bool) -> list[RowLogits]:
    if not finds_best:
        return [RowLogits(row) for row in logits.numpy()]
    top, best = logits.max(1)
    found = best.where(top.isfinite(), -1).tolist()  # the step's one wait for the device
    return [
        RowLogits(row, token if token >= 0 else None)
        for row, token in zip(logits, found, strict=True)
    ]
