"""A batch of lanes: their edits, their logits and their steps."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError, checked_int
from kvext.nn.checkpoint import TokenIds
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Runtime
from kvext.search.beams import BeamLane
from kvext.search.guidance import Grammar, Guide
from kvext.search.lane import Lane, SingleLane
from kvext.search.options import SearchOptions
from kvext.search.outputs import Outputs
from kvext.search.padding import split_rows
from kvext.search.processing import processed
from kvext.search.sequence import Sequence
from kvext.search.termination import Termination


class Search:
    def __init__(
        self,
        runtime: Runtime,
        options: SearchOptions,
        ids: TokenIds,
        grammar: Grammar | None,
        termination: Termination,
    ) -> None:
        options.check_together()
        self._options = options
        self._ids = ids
        self._grammar = grammar
        self._vocab_size = runtime.architecture.vocab_size
        self._outputs = Outputs(runtime, options.chunk_size, termination.check)
        self._termination = termination
        self.paused_by: str | None = None  # why a stream ended; it lasts until the next change
        self._given_logits: Logits | None = None  # [batch_size, num_beams, vocab_size]
        self._lanes: list[Lane] = []
        # A random stream for each lane, so that its tokens do not depend on its neighbours.
        seed = np.random.SeedSequence(None if options.random_seed < 0 else options.random_seed)
        for random in np.random.default_rng(seed).spawn(options.batch_size):
            start = Sequence(runtime.rows), options, ids, random
            beams = options.num_beams > 1
            self._lanes.append(BeamLane(*start, runtime.rows) if beams else SingleLane(*start))
        self._guides = {lane: Guide(grammar) for lane in self._lanes} if grammar else {}

    def length(self, row: int | None = None) -> int:
        return max(len(lane.sequences[0]) for lane in self._chosen(row))

    def stop_reason(self, row: int) -> str | None:
        own = self._lanes[self._checked_row(row)].stop_reason
        if self.paused_by == "stop":
            return "stop"
        return own or ("cancelled" if self._termination.is_set else self.paused_by)

    def has_finished(self) -> bool:
        return all(lane.stop_reason for lane in self._lanes)

    def is_done(self) -> bool:
        self._termination.check()
        return self.has_finished() or self.paused_by == "stop"

    def sequence(self, index: int) -> NDArray[np.int32]:
        per_lane = self._options.num_return_sequences
        lane, rank = divmod(
            checked_int("index", index, high=len(self._lanes) * per_lane - 1), per_lane
        )
        return np.array(self._lanes[lane].result(rank).tokens, np.int32)

    def next_tokens(self) -> NDArray[np.int32]:
        self._require_tokens("read the next tokens")
        return np.array([token for lane in self._lanes for token in lane.next_tokens()], np.int32)

    def logits(self) -> Logits:
        self._require_tokens("read the logits")
        if self._given_logits is not None:
            return self._given_logits.reshape(-1, self._vocab_size).copy()
        return np.stack([row.values for row in self._outputs.last(self._sequences(self._lanes))])

    def logits_of_last_pass(self) -> Logits:
        self._require_tokens("read the logits")
        return self._outputs.of_last_pass(self._sequences(self._lanes))

    def set_logits(self, logits: Logits) -> None:
        self._require_tokens("set the logits")
        shape = len(self._lanes), self._options.num_beams, self._vocab_size
        if logits.size != np.prod(shape):
            raise InputError(
                f"logits has shape {list(logits.shape)}, but must hold "
                f"{shape[0] * shape[1]} rows of {shape[2]} values"
            )
        tops = logits.reshape(-1, shape[2]).max(1)
        if (bad := np.flatnonzero(~np.isfinite(tops))).size:
            problem = "no finite value" if tops[bad[0]] < 0 else tops[bad[0]]
            raise InputError(f"row {bad[0]} of logits holds {problem}, so no token can be chosen")
        self._given_logits = logits.reshape(shape)

    def append(self, tokens: NDArray[np.int32], row: int | None) -> None:
        lanes = self._chosen(row)
        rows = dict(zip(lanes, split_rows(tokens, len(lanes), self._ids), strict=True))
        if self._options.num_beams > 1:  # padding alone is no reason to give up a row's beams
            rows = {lane: padded for lane, padded in rows.items() if padded.tokens}
        with self._appending(list(rows), tokens.size // len(lanes)) as sequences:
            for sequence, (before, real, after) in zip(sequences, rows.values(), strict=True):
                sequence.pad(before)
                sequence.extend(real)
                sequence.pad(after)

    def append_embeddings(self, vectors: NDArray[np.float32], row: int | None) -> None:
        if len(lanes := self._chosen(row)) > 1:
            raise InputError(f"batch_size is {len(lanes)}, so append_embeddings needs row=")
        with self._appending(lanes, len(vectors)) as [sequence]:
            sequence.extend_embeddings(list(vectors))

    def truncate(self, length: int, row: int | None = None) -> None:
        length = checked_int("length", length)
        if length > self.length(row):
            holder = "the sequence" if row is None else f"row {row}"
            raise InputError(f"cannot rewind to {length}: {holder} has {self.length(row)} tokens")
        self._given_logits = self.paused_by = None
        for lane in self._chosen(row):
            sequence = lane.editable(length)
            sequence.truncate(length)
            lane.restart(sequence)

    def step(self) -> None:
        self._termination.check()
        self._require_tokens("generate")
        limit = self._options.max_length
        live = [
            lane for lane in self._lanes if not lane.stop_reason and len(lane.sequences[0]) < limit
        ]
        if not live:
            if all(lane.stop_reason == "eos" for lane in self._lanes):
                return
            raise InputError(f"cannot generate past max_length, which is {limit}")
        moves = {lane: lane.plan(scores) for lane, scores in self._scores(live).items()}
        self._given_logits = self.paused_by = None
        grown = {lane for lane, move in moves.items() if move()}
        longest = max((len(lane.sequences[0]) for lane in grown), default=0)
        for lane in self._lanes:
            if lane not in moves:
                lane.rest()
            if lane not in grown:
                lane.keep_pace(longest)

    def _scores(self, lanes: list[Lane]) -> dict[Lane, list[RowLogits]]:
        """The processed logits of each lane's sequences."""
        allowed = {
            sequence: self._guides[lane].allowed(sequence) if self._guides else None
            for lane in lanes
            for sequence in dict.fromkeys(lane.sequences)
        }
        raw = self._raw_logits(allowed)
        scores = {
            sequence: processed(raw[sequence], sequence, self._options, self._ids.eos, mask)
            for sequence, mask in allowed.items()
        }
        return {lane: [scores[sequence] for sequence in lane.sequences] for lane in lanes}

    def _raw_logits(
        self, allowed: dict[Sequence, NDArray[np.bool_] | None]
    ) -> dict[Sequence, RowLogits]:
        if self._given_logits is not None:
            given = map(RowLogits, self._given_logits.reshape(-1, self._vocab_size))
            # Reversed, so that a sequence that stands for several beams takes its first row.
            return dict(reversed(list(zip(self._sequences(self._lanes), given, strict=True))))
        raw = {}
        if self._grammar and self._grammar.skips_forced:
            for sequence, mask in allowed.items():
                if mask is not None and np.count_nonzero(mask) == 1:
                    raw[sequence] = RowLogits(np.zeros(self._vocab_size, np.float32))
        needed = [sequence for sequence in allowed if sequence not in raw]
        return raw | dict(zip(needed, self._outputs.last(needed), strict=True))

    @contextlib.contextmanager
    def _appending(self, lanes: list[Lane], count: int) -> Iterator[list[Sequence]]:
        """Yields the sequences to extend, then runs the model on them; or undoes it all."""
        self._termination.check()
        longest = max((len(lane.result(0)) for lane in lanes), default=0)
        if longest + count > self._options.max_length:
            raise InputError(
                f"cannot append {count} tokens to {longest}: "
                f"max_length is {self._options.max_length}"
            )
        sequences = [lane.editable() for lane in lanes]
        marks = [sequence.mark() for sequence in sequences]
        try:
            yield sequences
            self._outputs.last([sequence for sequence in sequences if sequence.row.tokens])
        except BaseException:
            for sequence, mark in zip(sequences, marks, strict=True):
                sequence.restore(mark)
            raise
        self._given_logits = self.paused_by = None
        for lane, sequence, mark in zip(lanes, sequences, marks, strict=True):
            sequence.last_pass = range(mark.length, len(sequence))
            lane.restart(sequence)

    def _checked_row(self, row: int) -> int:
        return checked_int("row", row, high=len(self._lanes) - 1)

    def _chosen(self, row: int | None) -> list[Lane]:
        return self._lanes if row is None else [self._lanes[self._checked_row(row)]]

    @staticmethod
    def _sequences(lanes: Iterable[Lane]) -> list[Sequence]:
        return [sequence for lane in lanes for sequence in lane.sequences]

    def _require_tokens(self, action: str) -> None:
        for row, lane in enumerate(self._lanes):
            if not lane.sequences[0].row.tokens:
                empty = "the sequence is empty" if len(self._lanes) == 1 else f"row {row} is empty"
                raise InputError(f"cannot {action}: {empty}; call append_tokens first")
