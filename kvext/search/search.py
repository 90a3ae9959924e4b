"""A batch of lanes: their edits, their logits and their steps."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError, checked_ascending, checked_int
from kvext.nn.settings import Settings
from kvext.runtime.logits import Logits
from kvext.runtime.runtime import Pace
from kvext.search.beams import BeamLane
from kvext.search.choosing import choices
from kvext.search.lane import Lane, SingleLane
from kvext.search.outputs import Outputs
from kvext.search.padding import split_rows
from kvext.search.randomness import RandomStream
from kvext.search.scores import Scores
from kvext.search.sequence import Sequence
from kvext.search.setup import Setup
from kvext.search.speculation import Speculator
from kvext.search.termination import Termination


class Search:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._options = options = setup.options
        self._rows = rows = setup.runtime.rows
        self.termination = Termination()
        self.paused_by: str | None = None  # why a stream ended; it lasts until the next change
        self.lanes: list[Lane] = []
        for index in range(options.n_rows):
            random = RandomStream.of_row(options.random_seed, index)
            start = Sequence(rows), options, setup.ids, random
            self.lanes.append(
                BeamLane(*start, rows) if options.num_beams > 1 else SingleLane(*start)
            )
        speculator = Speculator(setup.runtime, setup.speculation, options.max_length)
        pace = Pace(options.chunk_size, self.termination.check)
        self._outputs = Outputs(setup.runtime, pace, speculator if setup.speculation else None)
        self.scores = Scores(setup, self.lanes, self._outputs)

    def fork(self) -> "Search":
        twin = Search(self.setup)
        for lane, original in zip(twin.lanes, self.lanes, strict=True):
            sequences, values = original.state()
            lane.resume([sequence.fork() for sequence in sequences], Settings(values, "a fork"))
            lane.random = original.random.fork()
        twin.paused_by, twin.scores.given = self.paused_by, self.scores.given
        return twin

    def all_sequences(self) -> list[Sequence]:
        """Each once, finished beams included."""
        return [sequence for lane in self.lanes for sequence in lane.state()[0]]

    def discard(self) -> None:
        self.setup.runtime.discard(row for s in self.all_sequences() for row in s.held_rows())

    def length(self, row: int | None = None) -> int:
        return max(len(lane.sequences[0]) for lane in self._chosen(row))

    def stop_reason(self, row: int) -> str | None:
        own = self.lanes[self._checked_row(row)].stop_reason
        if self.paused_by == "stop":
            return "stop"
        return own or ("cancelled" if self.termination.is_set else self.paused_by)

    def has_finished(self) -> bool:
        return all(lane.stop_reason for lane in self.lanes)

    def is_done(self) -> bool:
        self.termination.check()
        return self.has_finished() or self.paused_by == "stop"

    def sequence(self, index: int) -> NDArray[np.int32]:
        per_lane = self._options.num_return_sequences // self._options.n_samples
        last = len(self.lanes) * per_lane - 1
        lane, rank = divmod(checked_int("index", index, high=last), per_lane)
        return np.array(self.lanes[lane].result(rank).tokens, np.int32)

    def next_tokens(self) -> NDArray[np.int32]:
        self._require_tokens("read the next tokens")
        return np.array([token for lane in self.lanes for token in lane.next_tokens()], np.int32)

    def logits(self) -> Logits:
        self._require_tokens("read the logits")
        if self.scores.given is not None:
            return self.scores.given.copy()
        return np.stack([row.values for row in self._outputs.last(self._sequences())])

    def logits_of_last_pass(self) -> Logits:
        self._require_tokens("read the logits")
        return self._outputs.of_last_pass(self._sequences())

    def set_logits(self, logits: Logits) -> None:
        self._require_tokens("set the logits")
        self.scores.give(logits)

    def score(self, tokens: list[int], row: int | None) -> NDArray[np.float32]:
        lane = self._only(row, "score")
        self._require_tokens("score", [lane])
        return self._outputs.score(lane.result(0), tokens)

    def append(self, tokens: NDArray[np.int32], row: int | None) -> None:
        lanes = self._chosen(row)
        n_copies = self._options.n_samples if row is None else 1
        given = split_rows(tokens, len(lanes) // n_copies, self.setup.ids)
        rows = {lane: given[index // n_copies] for index, lane in enumerate(lanes)}
        if self._options.num_beams > 1:  # padding alone is no reason to give up a row's beams
            rows = {lane: padded for lane, padded in rows.items() if padded.tokens}
        with self._appending(list(rows), tokens.size // len(given)) as sequences:
            for sequence, (before, real, after) in zip(sequences, rows.values(), strict=True):
                sequence.pad(before)
                sequence.extend(real)
                sequence.pad(after)

    def append_embeddings(self, vectors: NDArray[np.float32], row: int | None) -> None:
        if self._options.batch_size > 1:
            self._only(row, "append_embeddings")
        by_id = dict(zip(self._rows.embedding_ids(len(vectors)), vectors, strict=True))
        with self._appending(self._chosen(row), len(vectors)) as sequences:
            for sequence in sequences:
                sequence.extend_embeddings(by_id)

    def truncate(self, length: int, row: int | None = None) -> None:
        length = checked_int("length", length)
        if length > self.length(row):
            holder = "the sequence" if row is None else f"row {row}"
            raise InputError(f"cannot rewind to {length}: {holder} has {self.length(row)} tokens")
        self._note_change()
        for lane in self._chosen(row):
            sequence = lane.editable(length)
            sequence.truncate(length)
            lane.restart(sequence)

    def compact(self, keep_index: object, row: int | None) -> None:
        self.setup.runtime.architecture.check_compactable()
        lane = self._only(row, "compact")
        kept = checked_ascending("keep_index", keep_index, len(lane.result(0)))
        sequence = lane.editable()
        self._outputs.settle(sequence, kept[-1] + 1 if kept else 0)
        sequence.compact(kept)
        self._note_change()
        lane.restart(sequence)

    def step(self) -> None:
        self.termination.check()
        self._require_tokens("generate")
        limit, slides = self._options.max_length, self._options.slides
        live = [
            lane
            for lane in self.lanes
            if not lane.stop_reason and (slides or lane.sequences[0].room(limit))
        ]
        if not live:
            if all(lane.stop_reason == "eos" for lane in self.lanes):
                return
            if self.length() < limit:
                raise self._out_of_positions("generate")
            raise InputError(f"cannot generate past max_length, which is {limit}")
        asked = {lane: lane.ask(greedy) for lane, greedy in self.scores.of(live).items()}
        answers = iter(choices([question for own in asked.values() for question in own]))
        self._note_change()
        grown = {
            lane for lane in live if lane.advance(list(itertools.islice(answers, len(asked[lane]))))
        }
        longest = max((len(lane.sequences[0]) for lane in grown), default=0)
        for lane in self.lanes:
            if lane not in asked:
                lane.rest()
            if lane not in grown:
                lane.keep_pace(longest)

    @contextlib.contextmanager
    def _appending(self, lanes: list[Lane], count: int) -> Iterator[list[Sequence]]:
        """Yields the sequences to extend, then runs the model on them."""
        self.termination.check()
        for lane in lanes:
            self._check_room(lane.result(0), count)
        originals = [lane.editable() for lane in lanes]
        sequences = [self._with_room(sequence, count) for sequence in originals]
        starts = [len(sequence) for sequence in sequences]
        yield sequences
        if replaced := [row for s in set(originals) - set(sequences) for row in s.held_rows()]:
            self._rows.collect()
            self._rows.make_room([sequence.row for sequence in sequences], replaced)
        self._outputs.prefill([sequence for sequence in sequences if sequence.row.tokens])
        self.setup.runtime.wait()  # so that an error on the device is raised by this call
        self._note_change()
        for lane, sequence, start in zip(lanes, sequences, starts, strict=True):
            sequence.last_pass = range(start, len(sequence))
            lane.restart(sequence)

    def _check_room(self, sequence: Sequence, count: int) -> None:
        o = self._options
        n_kept = min(len(sequence), o.keep_first) if o.slides else len(sequence)
        if n_kept + count > o.max_length:
            kept = f"the {n_kept} that a slide keeps" if o.slides else n_kept
            raise InputError(
                f"cannot append {count} tokens to {kept}: max_length is {o.max_length}"
            )
        if not o.slides and count > sequence.room(o.max_length):
            raise self._out_of_positions(f"append {count} tokens")

    def _with_room(self, sequence: Sequence, count: int) -> Sequence:
        """The sequence itself, or a slid copy to take its place once the append has succeeded."""
        o = self._options
        if count <= sequence.room(o.max_length):
            return sequence
        slid = sequence.fork()
        slid.slide(o.keep_first, max(o.max_length // 2 - count, 0))
        return slid

    def _out_of_positions(self, action: str) -> InputError:
        return InputError(
            f"cannot {action}: compacted tokens keep their positions, and the model has "
            f"{self._rows.n_positions}; rewind, or use context_overflow='slide'"
        )

    def _note_change(self) -> None:
        self.scores.given = self.paused_by = None

    def _checked_row(self, row: int) -> int:
        return checked_int("row", row, high=len(self.lanes) - 1)

    def _chosen(self, row: int | None) -> list[Lane]:
        return self.lanes if row is None else [self.lanes[self._checked_row(row)]]

    def _only(self, row: int | None, method: str) -> Lane:
        if len(lanes := self._chosen(row)) > 1:
            raise InputError(f"the generator has {len(lanes)} rows, so {method} needs row=")
        return lanes[0]

    def _sequences(self) -> list[Sequence]:
        return [sequence for lane in self.lanes for sequence in lane.sequences]

    def _require_tokens(self, action: str, lanes: list[Lane] | None = None) -> None:
        for lane in lanes or self.lanes:
            if not lane.sequences[0].row.tokens:
                name = f"row {self.lanes.index(lane)}" if self.lanes[1:] else "the sequence"
                raise InputError(f"cannot {action}: {name} is empty; call append_tokens first")
