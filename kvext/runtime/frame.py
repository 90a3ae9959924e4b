"""The buffers for steps of one shape, and the recorded pass over them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.nn.decoder import Activations, Decoder
from kvext.ops import native
from kvext.ops.backend import StepIndices
from kvext.runtime.storage import PageStorage
from kvext.step import Step

_NARROWEST_TABLE = 64
_PADDING = np.array([[-1], [0], [0]], np.int32)  # no slot, any row, no keys


class Shape(NamedTuple):
    n_tokens: int
    n_rows: int
    table_width: int  # a power of two, so that a growing row rarely needs a new frame

    @classmethod
    def of(cls, step: Step, n_tokens: int) -> "Shape":
        """`n_tokens` may pad the step. Rows are padded alike."""
        n_rows = min(n_tokens, 1 << (len(step.page_tables) - 1).bit_length())
        n_pages = max(_NARROWEST_TABLE, *map(len, step.page_tables))
        return cls(n_tokens, n_rows, 1 << (n_pages - 1).bit_length())


class Frame:
    def __init__(self, decoder: Decoder, shape: Shape) -> None:
        self._decoder = decoder
        self._activations = Activations(decoder.architecture, decoder.backend, shape.n_tokens)
        # Inputs are filled on the host. On the CPU, the device's tensor is that same memory.
        sizes = [shape.n_tokens] * 3 + [shape.n_rows * shape.table_width]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
        self._device = self._host.to(decoder.backend.device)
        self._host_rotation = self._activations.rotation.zero_().cpu()
        slots, rows, kv_lens, table = self._device.split(sizes)
        self._indices = StepIndices(slots, rows, kv_lens, table.view(shape.n_rows, -1))
        self._per_token = self._host.numpy()[: -sizes[3]].reshape(3, -1)
        self._table = self._host.numpy()[-sizes[3] :].reshape(shape.n_rows, -1)
        self._replay: Callable[[], None] | None = None

    def run(self, step: Step, storage: PageStorage, replayed: bool) -> Tensor:
        """The step's final hidden states, [n_tokens, hidden_size], valid until the next run."""
        decoder, activations, indices = self._decoder, self._activations, self._indices
        self._load(step)

        def layers(queue: native.Kernels) -> None:
            decoder.layers(queue, activations, indices, storage.layers)

        if replayed:
            self._replay = self._replay or decoder.backend.record(layers)
            self._replay()
        else:
            layers(decoder.backend.queue())
        return activations.normed[: len(step.tokens)]

    def _load(self, step: Step) -> None:
        n_tokens = len(step.tokens)
        self._per_token[:, :n_tokens] = step.slots, step.rows, step.kv_lens
        self._per_token[:, n_tokens:] = _PADDING
        for table, pages in zip(self._table, step.page_tables, strict=False):
            table[: len(pages)] = pages
        self._indices.segments = step.segments
        rope = self._decoder.architecture.rope
        rope.rotate(self._host_rotation.numpy()[:n_tokens], step.positions, step.regimes)
        self._decoder.backend.upload(self._device, self._host)
        self._decoder.backend.upload(self._activations.rotation, self._host_rotation)
        self._decoder.embed(step, self._activations)
