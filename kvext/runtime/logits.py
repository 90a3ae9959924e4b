"""Logits that stay on their device until their values are needed."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Logits = NDArray[np.float32]


class RowLogits:
    """Holds the logits that follow one token, [vocab_size], on the device that computed them.

    Sampling runs on that device too, so a step on a GPU never reads `values`.
    """

    def __init__(self, stored: Tensor | Logits) -> None:
        self.stored = stored  # a tensor only on a GPU

    @cached_property
    def values(self) -> Logits:
        return self.stored.cpu().numpy() if isinstance(self.stored, Tensor) else self.stored


def split_rows(logits: Tensor) -> list[RowLogits]:
    return [RowLogits(row) for row in (logits if logits.is_cuda else logits.numpy())]
