"""The buffers for steps of one shape, and the recorded pass over them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.cache.step import Step
from kvext.checks import INT32_MAX, ceil_div
from kvext.nn.adapter import AdapterRun, adapter_runs
from kvext.nn.decoder import Decoder, LayerRange
from kvext.nn.layers.context import StepCache
from kvext.nn.rope import rotate_in_grid
from kvext.ops.backend import SEEN_BITS, States, StepIndices
from kvext.ops.native import Kernels
from kvext.ops.uploads import upload, uploaded
from kvext.runtime.logits import Results, as_results
from kvext.runtime.observer import Observer
from kvext.runtime.storage import PageStorage

_NARROWEST_TABLE = 64
# If the logits of at most this many tokens are wanted, the others stop once the last layer has
# stored their K/V. The wanted ones then attend one at a time, which pays only if they are few.
_MOST_SELECTED = 16
_N_TOKEN_FIELDS = 4  # each token's id, position, row and number of keys


class Shape(NamedTuple):
    """The sizes that decide a frame's buffers. Steps of one shape can share a recording."""

    n_tokens: int
    n_rows: int
    table_width: int  # a power of two, so that a growing row rarely needs a new frame
    n_snapshots: int  # a power of two as well, or 0
    n_seen_words: int  # of a token's mask: a power of two too, or 0 if the step has no tree
    wants_all_logits: bool
    runs: tuple[AdapterRun, ...]
    masks_adapters: bool  # whether each run spans the step, with a mask that is one of its inputs

    @classmethod
    def of(cls, step: Step, n_tokens: int, masks_adapters: bool) -> "Shape":
        """Return the shape of a step that is padded to `n_tokens`. Its rows are padded too.

        With `masks_adapters`, the shape depends on which adapters the step has, but not on which
        tokens have them.
        """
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
        n_words = 0
        if step.ancestries:
            n_bits = max(each.seen for each in step.ancestries.values()).bit_length()
            n_words = _power_of_two(ceil_div(n_bits, SEEN_BITS))
        return cls(
            n_tokens, n_rows, width, n_snapshots, n_words, wants_all_logits, runs, masks_adapters
        )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Frame:
    """Runs steps of one shape: it copies each into its buffers, and then runs the decoder."""

    def __init__(
        self, decoder: Decoder, shape: Shape, storage: PageStorage, replay_logits: Tensor | None
    ) -> None:
        """Make the buffers.

        With `replay_logits`, a buffer that frames share, the pass is recorded once and replayed.
        """
        self._decoder = decoder
        self._ropes = decoder.architecture.ropes
        self._is_replayed = replay_logits is not None
        self._recorder: Kernels | None = None
        # The head is part of the recording if it is for every token, as in a decode step.
        self._logits = None
        if replay_logits is not None and shape.wants_all_logits:
            self._logits = replay_logits[: shape.n_tokens]
            self._results = as_results(self._logits)
        self._masked = [run.adapter for run in shape.runs] if shape.masks_adapters else []

        # The inputs are views of one buffer, which is filled on the host and uploaded in one copy.
        # On the CPU, the host's buffer is the device's.
        n_groups = len(storage.groups)
        shapes: dict[str, tuple[int, ...]] = {
            "per_token": (_N_TOKEN_FIELDS + n_groups, shape.n_tokens),  # and a slot in each group
            "page_tables": (n_groups, shape.n_rows, shape.table_width),
            "snapshots": (shape.n_snapshots, storage.snapshot_pages),
            "segments": (shape.n_rows, 3),
            "targets": (shape.n_tokens,),
            "masks": (len(self._masked), shape.n_tokens),
            "seen": (shape.n_tokens, shape.n_seen_words),
            "seen_starts": (shape.n_tokens if shape.n_seen_words else 0,),
        }
        rotation_shapes = [(shape.n_tokens, 2, rope.n_pairs) for rope in self._ropes]
        sizes = list(map(math.prod, [*shapes.values(), *rotation_shapes]))
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
        self._device = uploaded(self._host, decoder.backend.device)

        def views(whole: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
            pieces = iter(whole.split(sizes))
            integers = {name: next(pieces).view(own) for name, own in shapes.items()}
            return integers, [next(pieces).view(own).view(torch.float32) for own in rotation_shapes]

        on_host, rotations_on_host = views(self._host)
        self._inputs = {name: view.numpy() for name, view in on_host.items()}
        # For each group, each row's page table. A memoryview takes an array with a plain copy.
        self._tables = [
            [table.data.cast("B").cast("i") for table in tables]
            for tables in self._inputs["page_tables"]
        ]
        self._rotations = [view.numpy() for view in rotations_on_host]

        inputs, rotations = views(self._device)
        tokens, positions, rows, kv_lens, *slots = inputs["per_token"]
        self._groups = [
            StepIndices(own_slots, rows, kv_lens, table)
            for own_slots, table in zip(slots, inputs["page_tables"], strict=True)
        ]
        if shape.n_seen_words:
            for group in self._groups:
                group.seen = inputs["seen"]
                group.seen_starts = inputs["seen_starts"]
        self._state_indices = inputs["snapshots"], inputs["segments"], inputs["targets"]
        runs = shape.runs
        if self._masked:
            masks = inputs["masks"]
            runs = tuple(run._replace(mask=mask) for run, mask in zip(runs, masks, strict=True))
        self._activations = decoder.activations(tokens, positions, rotations, runs)

    def run(self, step: Step, storage: PageStorage, observer: Observer) -> Results | None:
        """Run the step, and return any logits that it wants: float32 [n_wanted, vocab_size]."""
        decoder = self._decoder
        backend = decoder.backend
        self._load(step)
        n_tokens = len(step.tokens)
        n_wanted = len(step.logit_index)
        is_few = n_wanted < n_tokens and n_wanted <= _MOST_SELECTED and not any(observer)
        stops_early = is_few and not self._is_replayed and decoder.last_kv_layer is not None
        if self._is_replayed:
            backend.replay(self._recording(storage))
        else:
            which = LayerRange.UP_TO_LAST_KV if stops_early else LayerRange.ALL
            cache = self._cache(storage, self._groups)._replace(on_queries=observer.on_queries)
            decoder.layers(backend.queue(), self._activations, cache, which)
        if observer.on_states:
            observer.on_states(self._activations.normed)

        if not n_wanted:
            return None
        if self._logits is not None:
            decoder.finish_logits(self._logits)
            shared = self._results[:n_tokens]  # The next step overwrites it.
            return shared.copy() if isinstance(shared, np.ndarray) else shared.clone()
        hidden = self._activations.normed[:n_tokens]
        runs = adapter_runs([step.adapters[index] for index in step.logit_index])
        if n_wanted < n_tokens:
            index = uploaded(torch.tensor(step.logit_index, device="cpu"), backend.device)
            hidden = self._run_selected(index, runs, storage) if stops_early else hidden[index]
        if step.wants_hidden:
            return as_results(hidden.to(torch.float32, copy=True))
        logits = hidden.new_empty(n_wanted, decoder.architecture.vocab_size, dtype=torch.float32)
        decoder.head(backend.queue(), self._activations, logits, hidden, runs)
        return as_results(decoder.finish_logits(logits))

    def _recording(self, storage: PageStorage) -> Kernels:
        """Return the recorded pass, and record it first if this is the frame's first step."""
        if self._recorder is None:
            activations = self._activations
            recorder = self._decoder.backend.recorder()
            self._decoder.layers(recorder, activations, self._cache(storage, self._groups))
            if self._logits is not None:
                hidden = activations.normed
                self._decoder.head(recorder, activations, self._logits, hidden, activations.runs)
            self._recorder = recorder
        return self._recorder

    def _run_selected(
        self, index: Tensor, runs: tuple[AdapterRun, ...], storage: PageStorage
    ) -> Tensor:
        """Run the remaining layers on just the tokens at `index`, and return their final states."""
        decoder = self._decoder
        selected = decoder.select(self._activations, index, runs)
        groups = [replace(own.of_tokens(index), slots=selected.no_slots) for own in self._groups]
        cache = self._cache(storage, groups)
        decoder.layers(decoder.backend.queue(), selected, cache, LayerRange.FROM_LAST_KV)
        return selected.normed

    def _cache(self, storage: PageStorage, groups: list[StepIndices]) -> StepCache:
        states = States(storage.cells, *self._state_indices)
        return StepCache(groups, storage.layers, states, storage.overflow_flags.by_layer)

    def _load(self, step: Step) -> None:
        """Copy the step into the input buffers."""
        n_tokens = len(step.tokens)
        per_token = self._inputs["per_token"]
        per_token[:, :n_tokens] = step.tokens, step.positions, step.rows, step.kv_lens, *step.slots
        if n_tokens < per_token.shape[1]:
            # A token that pads the step has no keys to attend to, and no slots to write.
            per_token[:_N_TOKEN_FIELDS, n_tokens:] = 0
            per_token[_N_TOKEN_FIELDS:, n_tokens:] = -1
        n_groups = len(self._groups)
        for group, tables in enumerate(self._tables):
            self._groups[group].segments = step.segments
            for table, pages in zip(tables, step.page_tables, strict=False):
                own = pages if n_groups == 1 else pages[group::n_groups]  # A slice is a copy.
                table[: len(own)] = own
        for rope, rotation in zip(self._ropes, self._rotations, strict=True):
            rope.rotate(rotation[:n_tokens], step.positions, step.regimes)
        if step.grids:
            self._load_grids(step)
        if step.image_ends:
            self._load_image_ends(step)
        if step.ancestries:
            self._load_ancestries(step)
        for index, adapter in enumerate(self._masked):
            self._inputs["masks"][index, :n_tokens] = [own is adapter for own in step.adapters]
        if step.sources:
            self._load_snapshots(step)
        upload(self._device, self._host)
        if step.embeddings:
            self._decoder.place_embeddings(step.embeddings, self._activations)

    def _load_grids(self, step: Step) -> None:
        grid_pairs = self._decoder.architecture.grid_pairs or (0, 0)
        for first, cells, n_columns in step.grids:
            places = [step.positions[first] + part for part in np.divmod(cells, n_columns)]
            for rope, rotation in zip(self._ropes, self._rotations, strict=True):
                rotate_in_grid(rope, rotation[first : first + len(cells)], places, grid_pairs)

    def _load_image_ends(self, step: Step) -> None:
        """Give each token its last visible key. Such a step's frame serves no other step."""
        ends = [step.image_ends.get(index, own) for index, own in enumerate(step.kv_lens)]
        on_host = torch.tensor(ends, dtype=torch.int32, device="cpu")
        kv_ends = uploaded(on_host, self._decoder.backend.device)
        for group in self._groups:
            group.kv_ends = kv_ends

    def _load_ancestries(self, step: Step) -> None:
        """Give each node of a tree its mask. Any other token's mask starts after all its keys."""
        seen = self._inputs["seen"]
        starts = self._inputs["seen_starts"]
        starts[:] = INT32_MAX
        for index, ancestry in step.ancestries.items():
            starts[index] = ancestry.start
            seen[index] = np.frombuffer(ancestry.seen.to_bytes(seen[index].nbytes, "little"), "<i4")

    def _load_snapshots(self, step: Step) -> None:
        for table, pages in zip(self._inputs["snapshots"], step.snapshots, strict=False):
            table[:] = pages
        segments = self._inputs["segments"]
        segments[len(step.sources) :] = 0
        segments[: len(step.sources)] = [
            (segment.first, segment.size, source)
            for segment, source in zip(step.segments, step.sources, strict=True)
        ]
        targets = self._inputs["targets"]
        targets[:] = -1
        targets[list(step.targets)] = list(step.targets.values())
