"""A generator's requests: their edits, their logits and their steps."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvext.checks import checked_ascending, checked_int
from kvext.errors import InputError, TerminatedError
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Pace
from kvext.search.guidance import Mask
from kvext.search.lane import Lane
from kvext.search.outputs import Outputs
from kvext.search.padding import Padded, split_rows
from kvext.search.randomness import RandomStream
from kvext.search.request import Request, Savepoint, Setup, allowed_by_grammars, chosen_for
from kvext.search.sequence import Sequence
from kvext.settings import Settings


class Termination:
    """The one piece of a generator that other threads may touch while it runs."""

    def __init__(self) -> None:
        self.is_set = False

    def check(self) -> None:
        if self.is_set:
            raise TerminatedError(
                "the session is terminated: set terminate_session to '0' to resume"
            )


class Search:
    """One request for each row of a generator, stepped together and kept at one length."""

    def __init__(self, setup: Setup, requests: list[Request] | None = None) -> None:
        options = setup.options
        self._rows = setup.runtime.rows
        self.termination = Termination()
        self.paused_by: str | None = None  # why a stream ended; it lasts until the next change
        self.given: Logits | None = None  # from set_logits: [n_rows * num_beams, vocab_size]
        requests = requests or [
            Request(setup, RandomStream.of_row(options.random_seed, index))
            for index in range(options.n_rows)
        ]
        self._take(setup, requests)
        self._savepoint: Savepoint | None = None  # while an edit is unfinished

    def _take(self, setup: Setup, requests: list[Request]) -> None:
        self.setup, self._options, self.requests = setup, setup.options, requests
        self.lanes = [request.lane for request in requests]
        pace = Pace(setup.options.chunk_size, self.termination.check)
        self._outputs = Outputs(setup.runtime, pace)

    def change(self, setup: Setup, restarts_grammar: bool = False, reseeds: bool = False) -> None:
        """Go on with other options, another grammar or another adapter."""
        old, new = self._options, setup.options
        for name in "batch_size", "num_beams", "num_return_sequences":
            if getattr(old, name) != getattr(new, name):
                raise InputError(
                    f"{name} is {getattr(old, name)}, and cannot change in a generator"
                )
        setup.check()
        if new.max_length < (length := max(map(len, self.all_sequences()))):
            raise InputError(
                f"max_length is {new.max_length}, but a row already has {length} tokens"
            )
        requests = [request.with_setup(setup, restarts_grammar) for request in self.requests]
        for index, request in enumerate(requests if reseeds else ()):
            seeded = RandomStream.of_row(new.random_seed, index)
            request.random.resume(Settings(seeded.state(), "a seed"))
        if (new.max_length, new.slides) != (old.max_length, old.slides):
            for request in requests:
                request.lane.note_limit()
        if setup.adapter is not self.setup.adapter:
            self.given = None
        self._take(setup, requests)

    def fork(self) -> "Search":
        twin = Search(self.setup, [request.fork() for request in self.requests])
        twin.paused_by, twin.given = self.paused_by, self.given
        return twin

    def begin_edit(self, row: int | None) -> None:
        requests = self.requests if row is None else [self.requests[self._checked_row(row)]]
        self._savepoint = Savepoint(self, requests)

    def end_edit(self) -> None:
        self._savepoint = None

    def undo(self) -> None:
        """Take back an edit that was begun and not ended, if there is one."""
        if self._savepoint:
            self._savepoint.restore()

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
        if self.given is not None:
            return self.given.copy()
        found = self._computed(self.requests, {})
        return np.stack([found[sequence].values for sequence in self._sequences()])

    def output_of_last_pass(self, hidden: bool) -> Logits:
        self._require_tokens("read the logits")
        return self._outputs.of_last_pass(self._sequences(), hidden)

    def set_logits(self, logits: Logits) -> None:
        self._require_tokens("set the logits")
        shape = len(self._sequences()), self.setup.runtime.architecture.vocab_size
        if logits.size != np.prod(shape):
            raise InputError(
                f"logits has shape {list(logits.shape)}, but must hold "
                f"{shape[0]} rows of {shape[1]} values"
            )
        tops = logits.reshape(shape).max(1)
        if (bad := np.flatnonzero(~np.isfinite(tops))).size:
            problem = "no finite value" if tops[bad[0]] < 0 else tops[bad[0]]
            raise InputError(f"row {bad[0]} of logits holds {problem}, so no token can be chosen")
        self.given = logits.reshape(shape)

    def score(self, tokens: list[int], row: int | None) -> NDArray[np.float32]:
        lane = self._only(row, "score")
        self._require_tokens("score", [lane])
        return self._outputs.scores([(lane.result(0), tokens)])[0]

    def n_prompts(self, row: int | None) -> int:
        """How many rows an append takes."""
        return self._options.batch_size if row is None else 1

    def append_padded(self, tokens: NDArray[np.int32], row: int | None) -> None:
        is_first = not any(lane.sequences[0].row.tokens for lane in self._chosen(row))
        self.append(split_rows(tokens, self.n_prompts(row), self.setup.ids, is_first), row)

    def append(self, given: list[Padded], row: int | None) -> None:
        lanes = self._chosen(row)
        rows = {lane: given[index * len(given) // len(lanes)] for index, lane in enumerate(lanes)}
        # A row that gets nothing stays as it is, and padding alone is no reason to give up beams.
        has_beams = self._options.num_beams > 1
        rows = {lane: p for lane, p in rows.items() if (p.tokens if has_beams else any(p))}
        counts = {lane: sum(map(len, padded)) for lane, padded in rows.items()}
        with self._appending(counts) as sequences:
            for sequence, (before, real, after) in zip(sequences, rows.values(), strict=True):
                sequence.pad(before)
                self._note_turn(sequence, real)
                sequence.extend(real)
                sequence.pad(after)

    def _note_turn(self, sequence: Sequence, tokens: list[int]) -> None:
        """Before they are appended. The grammar starts anew behind the first special one."""
        if (grammar := self.setup.grammar) and not grammar.turn_marks.isdisjoint(tokens):
            first = next(i for i, token in enumerate(tokens) if token in grammar.turn_marks)
            sequence.trail.starts += (len(sequence.trail.entries) + first + 1,)

    def append_embeddings(self, vectors: NDArray[np.float32], row: int | None) -> None:
        if self._options.batch_size > 1:
            self._only(row, "append_embeddings")
        by_id = dict(zip(self._rows.embedding_ids(len(vectors)), vectors, strict=True))
        with self._appending(dict.fromkeys(self._chosen(row), len(vectors))) as sequences:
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
            request
            for request in self.requests
            if not request.lane.stop_reason and (slides or request.lane.sequences[0].room(limit))
        ]
        if not live:
            if all(lane.stop_reason == "eos" for lane in self.lanes):
                return
            if self.length() < limit:
                raise self._out_of_positions("generate")
            raise InputError(f"cannot generate past max_length, which is {limit}")
        allowed, failed = allowed_by_grammars(live)
        for error in failed.values():
            raise InputError(*error.args)
        asked = {}
        for request, choices in chosen_for(
            live, self._to_choose_from(live, allowed), allowed
        ).items():
            if isinstance(choices, InputError):
                raise InputError(*choices.args)
            asked[request.lane] = choices
        self._note_change()
        grown = {lane for lane, choices in asked.items() if lane.advance(choices)}
        longest = max((len(lane.sequences[0]) for lane in grown), default=0)
        for lane in self.lanes:
            if lane not in asked:
                lane.rest()
            if lane not in grown:
                lane.keep_pace(longest)

    def _to_choose_from(
        self, live: list[Request], allowed: dict[Sequence, Mask]
    ) -> dict[Sequence, RowLogits]:
        if self.given is not None:
            # Reversed, so that a sequence that stands for several beams takes its first row.
            return dict(zip(self._sequences()[::-1], map(RowLogits, self.given[::-1]), strict=True))
        forced = {}
        if self.setup.grammar and self.setup.grammar.skips_forced:
            for sequence, mask in allowed.items():
                if np.count_nonzero(mask) == 1:
                    forced[sequence] = RowLogits(np.zeros(len(mask), np.float32))
        return self._computed(live, forced)

    def _computed(
        self, requests: list[Request], known: dict[Sequence, RowLogits]
    ) -> dict[Sequence, RowLogits]:
        needed = {s: r.speculator for r in requests for s in r.lane.sequences if s not in known}
        self._outputs.compute(needed)
        return known | {s: s.logits for s in needed if s.logits is not None}

    @contextlib.contextmanager
    def _appending(self, counts: dict[Lane, int]) -> Iterator[list[Sequence]]:
        """Yields the sequences to extend, then runs the model on them."""
        self.termination.check()
        lanes = list(counts)
        for lane, count in counts.items():
            self._check_room(lane.result(0), count)
        originals = [lane.editable() for lane in lanes]
        sequences = list(map(self._with_room, originals, counts.values()))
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
        self.given = self.paused_by = None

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
