"""Logits that stay on their device until their values are needed."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Logits = NDArray[np.float32]
# What a pass gives: a tensor on a GPU, and an array on the host. A decode step on the CPU then
# needs no tensor operation, each of which is slow once the weights have evicted torch's code.
Results = Tensor | Logits


class RowLogits:
    """Holds the logits that follow one token, [vocab_size], on the device that computed them.

    Sampling runs on that device too, so a step on a GPU never reads `values`.
    """

    def __init__(self, stored: Results) -> None:
        self.stored = stored
        self.is_on_gpu = not isinstance(stored, np.ndarray)

    @property
    def values(self) -> Logits:
        """The logits on the host. Each read of a GPU's logits copies them."""
        return on_host(self.stored)


def on_host(results: Results) -> Logits:
    return results if isinstance(results, np.ndarray) else results.cpu().numpy()


def as_results(results: Tensor) -> Results:
    """Return a GPU's tensor as it is, and the host's as an array over the same memory."""
    return results if results.is_cuda else results.numpy()
