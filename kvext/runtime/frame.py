"""The buffers for steps of one shape, and the recorded pass over them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvext.cache.step import Step
from kvext.nn.adapter import AdapterRun, adapter_runs
from kvext.nn.decoder import Activations, Decoder, Stretch
from kvext.ops.backend import States, StepIndices
from kvext.ops.native import Kernels
from kvext.ops.uploads import upload, uploaded
from kvext.runtime.storage import PageStorage

_NARROWEST_TABLE = 64
_MOST_PARTED = 16  # wanted tokens: they attend one at a time, which pays only if they are few
# A token that pads a step: any id, position and row, and no keys. It has no slots either.
_N_COLUMNS = 4


class Shape(NamedTuple):
    n_tokens: int
    n_rows: int
    table_width: int  # a power of two, so that a growing row rarely needs a new frame
    n_snapshots: int  # the same
    wants_all_logits: bool
    runs: tuple[AdapterRun, ...]
    masks_adapters: bool  # whether each run spans the step, with a mask that is one of its inputs

    @classmethod
    def of(cls, step: Step, n_tokens: int, masks_adapters: bool) -> "Shape":
        """`n_tokens` may pad the step. Rows are padded alike. With `masks_adapters`, the shape
        depends on which adapters the step has, but not on which tokens have them."""
        n_rows = min(n_tokens, _power_of_two(len(step.page_tables)))
        n_pages = max(_NARROWEST_TABLE, max(map(len, step.page_tables)) // len(step.slots))
        wants_all_logits = len(step.logit_index) == len(step.tokens) and not step.wants_hidden
        if masks_adapters:
            present = {each for each in step.adapters if each}
            adapters = sorted(present, key=lambda each: (each.fingerprint, id(each)))
            runs = tuple(AdapterRun(adapter, 0, n_tokens) for adapter in adapters)
        else:
            runs = adapter_runs(step.adapters)
        n_snapshots = _power_of_two(max(len(step.snapshots), 4 * n_rows)) if step.sources else 0
        width = _power_of_two(n_pages)
        return cls(n_tokens, n_rows, width, n_snapshots, wants_all_logits, runs, masks_adapters)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Frame:
    def __init__(
        self, decoder: Decoder, shape: Shape, storage: PageStorage, replay_logits: Tensor | None
    ) -> None:
        """With `replay_logits`, a buffer that frames share, the pass is recorded and replayed."""
        self._decoder, backend, n_tokens = decoder, decoder.backend, shape.n_tokens
        self._is_replayed = replay_logits is not None
        self._recorder: Kernels | None = None
        # The head is part of the recording if it is for every token, as in a decode step.
        self._logits = None
        if replay_logits is not None and shape.wants_all_logits:
            self._logits = replay_logits[:n_tokens]

        # Inputs are filled on the host, and go up in one copy. On the CPU they are already there.
        n_groups, self._ropes = len(storage.groups), decoder.architecture.ropes
        self._masked = [run.adapter for run in shape.runs] if shape.masks_adapters else []
        shapes: list[tuple[int, ...]] = [
            (_N_COLUMNS + n_groups, n_tokens),
            (n_groups, shape.n_rows, shape.table_width),
            (shape.n_snapshots, storage.snapshot_pages),
            (shape.n_rows, 3),
            (n_tokens,),
            (len(self._masked), n_tokens),
            *((n_tokens, 2, rope.n_pairs) for rope in self._ropes),
        ]
        sizes = list(map(math.prod, shapes))
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
        self._device = uploaded(self._host, backend.device)

        def parts(whole: Tensor) -> list[Tensor]:
            views = [part.view(own) for part, own in zip(whole.split(sizes), shapes, strict=True)]
            return views[:6] + [view.view(torch.float32) for view in views[6:]]

        (
            self._per_token,
            self._table,
            self._snapshots,
            self._runs,
            self._targets,
            self._masks,
            *self._rotations,
        ) = (part.numpy() for part in parts(self._host))
        per_token, table, snapshots, runs, targets, masks, *rotations = parts(self._device)
        tokens, positions, rows, kv_lens, *slots = per_token
        self._indices = [
            StepIndices(own, rows, kv_lens, pages) for own, pages in zip(slots, table, strict=True)
        ]
        self._recurrence = snapshots, runs, targets
        adapted = shape.runs
        if self._masked:
            adapted = tuple(r._replace(mask=mask) for r, mask in zip(adapted, masks, strict=True))
        self._activations = Activations(decoder, tokens, positions, rotations, adapted)

    def run(self, step: Step, storage: PageStorage) -> Tensor | None:
        """The logits that the step wants, if any: float32 [n_wanted, vocab_size]."""
        decoder, backend = self._decoder, self._decoder.backend
        self._load(step)
        n_wanted, a = len(step.logit_index), self._activations
        is_few = n_wanted < len(step.tokens) and n_wanted <= _MOST_PARTED
        is_parted = is_few and not self._is_replayed and decoder.last_kv_layer is not None
        if not self._is_replayed:
            self._submit(backend.queue(), storage, Stretch.UP_TO_KV if is_parted else Stretch.WHOLE)
        else:
            if self._recorder is None:
                self._submit(recorder := backend.recorder(), storage)
                self._recorder = recorder
            backend.replay(self._recorder)

        if not step.logit_index:
            return None
        if self._logits is not None:
            return decoder.finished(self._logits[: len(step.tokens)].clone())
        hidden = a.normed[: len(step.tokens)]
        runs = adapter_runs([step.adapters[index] for index in step.logit_index])
        if n_wanted < len(hidden):
            index = uploaded(torch.tensor(step.logit_index, device="cpu"), backend.device)
            hidden = self._finish(index, runs, storage) if is_parted else hidden[index]
        if step.wants_hidden:
            return hidden.to(torch.float32, copy=True)
        logits = hidden.new_empty(len(hidden), decoder.architecture.vocab_size, dtype=torch.float32)
        decoder.head(backend.queue(), a, logits, hidden, runs)
        return decoder.finished(logits)

    def _finish(self, index: Tensor, runs: tuple[AdapterRun, ...], storage: PageStorage) -> Tensor:
        """The final hidden states of those tokens, whose K/V is stored."""
        decoder, few = self._decoder, self._activations.of_tokens(self._decoder, index, runs)
        groups = [
            StepIndices(few.no_slots, own.rows[index], own.kv_lens[index], own.page_table)
            for own in self._indices
        ]
        states = States(storage.cells, *self._recurrence)
        decoder.layers(
            decoder.backend.queue(), few, groups, storage.layers, states, Stretch.AFTER_KV
        )
        return few.normed

    def _submit(
        self, queue: Kernels, storage: PageStorage, stretch: Stretch = Stretch.WHOLE
    ) -> None:
        states = States(storage.cells, *self._recurrence)
        self._decoder.layers(
            queue, self._activations, self._indices, storage.layers, states, stretch
        )
        if self._logits is not None:
            a = self._activations
            self._decoder.head(queue, a, self._logits, a.normed, a.runs)

    def _load(self, step: Step) -> None:
        n_tokens = len(step.tokens)
        columns = step.tokens, step.positions, step.rows, step.kv_lens, *step.slots
        self._per_token[:, :n_tokens] = columns
        if n_tokens < self._per_token.shape[1]:
            self._per_token[:_N_COLUMNS, n_tokens:], self._per_token[_N_COLUMNS:, n_tokens:] = 0, -1
        n_groups = len(self._indices)
        for group, (indices, tables) in enumerate(zip(self._indices, self._table, strict=True)):
            indices.segments = step.segments
            for table, pages in zip(tables, step.page_tables, strict=False):
                table[: len(pages) // n_groups] = pages[group::n_groups]
        for rope, rotation in zip(self._ropes, self._rotations, strict=True):
            rope.rotate(rotation[:n_tokens], step.positions, step.regimes)
        for index, adapter in enumerate(self._masked):
            self._masks[index, :n_tokens] = [own is adapter for own in step.adapters]
        if step.sources:
            self._load_snapshots(step)
        upload(self._device, self._host)
        if step.embeddings:
            self._decoder.place_embeddings(step.embeddings, self._activations)

    def _load_snapshots(self, step: Step) -> None:
        for table, pages in zip(self._snapshots, step.snapshots, strict=False):
            table[:] = pages
        self._runs[len(step.sources) :] = 0
        self._runs[: len(step.sources)] = [
            (segment.first, segment.size, source)
            for segment, source in zip(step.segments, step.sources, strict=True)
        ]
        self._targets[:] = -1
        self._targets[list(step.targets)] = list(step.targets.values())
