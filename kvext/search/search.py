"""The state of a generator: a job for each row, their edits, and the padding between them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvext.cache.images import CAUSAL, Images
from kvext.cache.row import common_prefix
from kvext.checks import checked_ascending, checked_int
from kvext.core import ModelCore
from kvext.errors import InputError, TerminatedError
from kvext.options import Options
from kvext.record import Record
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Chunking
from kvext.search import outputs
from kvext.search.attention import mean_attention
from kvext.search.job import Job
from kvext.search.kept_states import KeptStates
from kvext.search.padding import Padded, split_padding
from kvext.search.randomness import RandomStream
from kvext.search.sequence import Sequence
from kvext.search.step import next_logits
from kvext.search.trees import tree_logits


class Termination:
    """Holds the one flag of a generator that other threads may set while it runs."""

    def __init__(self) -> None:
        self.is_set = False

    def check(self) -> None:
        if self.is_set:
            raise TerminatedError(
                "the session is terminated: set terminate_session to '0' to resume"
            )


class Extension(NamedTuple):
    """Holds a sequence that has gained tokens on which the model has yet to run."""

    job: Job  # It continues from `sequence` if the append succeeds.
    sequence: Sequence
    n_tokens: int  # padding included


class Search(Record):
    """Steps a generator's rows together, and pads them to one length.

    Every method runs in a transaction. Those that change rows expect `track` to have been called.
    A step and an append each have two halves here, and `joint.py` runs the model between them.
    """

    def __init__(self, core: ModelCore, options: Options) -> None:
        self.core = core
        self.options = options
        self.termination = Termination()
        self.stream_stop: str | None = None  # why a stream ended; any change clears it
        self.given_logits: Logits | None = None  # from set_logits: [n_rows * num_beams, vocab_size]
        self._runtime = core.runtime
        self.jobs = []
        for index in range(options.n_rows):
            random = RandomStream.of_row(options.random_seed, index)
            self.jobs.append(Job(core, options, random, Sequence(core.runtime.rows)))

    def track(self, row: int | None) -> None:
        """Have the transaction put back that row, or all rows, if the edit fails."""
        self._runtime.transactions.track(self, *self._selected(row))

    def fork(self) -> Self:
        twin = self.copy()
        twin.termination = Termination()
        twin.jobs = [job.fork() for job in self.jobs]
        return twin

    def discard(self) -> None:
        self._runtime.discard(row for job in self.jobs for row in job.rows())

    def length(self, row: int | None = None) -> int:
        return max(len(job.sequence) for job in self._selected(row))

    def stop_reason(self, row: int) -> str | None:
        own = self._job(row).stop_reason
        if self.stream_stop == "stop":
            return "stop"
        return own or ("cancelled" if self.termination.is_set else self.stream_stop)

    def has_finished(self) -> bool:
        return all(job.stop_reason for job in self.jobs)

    def is_done(self) -> bool:
        self.termination.check()
        return self.has_finished() or self.stream_stop == "stop"

    def sequence(self, index: int) -> NDArray[np.int32]:
        per_job = self.options.num_return_sequences // self.options.n_samples
        last = len(self.jobs) * per_job - 1
        row, rank = divmod(checked_int("index", index, high=last), per_job)
        results = self.jobs[row].results()
        return np.array(results[min(rank, len(results) - 1)].tokens, np.int32)

    def next_tokens(self) -> NDArray[np.int32]:
        self._require_tokens("read the next tokens")
        tokens = [
            sequence.tokens[-1] if job.next_token is None else job.next_token
            for job in self.jobs
            for sequence in self._one_per_beam(job)
        ]
        return np.array(tokens, np.int32)

    def logits(self) -> Logits:
        self._require_tokens("read the logits")
        if self.given_logits is not None:
            return self.given_logits.copy()
        found = next_logits(self._runtime, self.jobs, self._chunking(), skipped={})
        return np.stack([found[sequence].values for sequence in self._all_beams()])

    def attention(self, n_queries: object, row: int | None) -> NDArray[np.float32]:
        job = self._only(row, "get_attention")
        self._require_tokens("read the attention", [job])
        count = checked_int("n_queries", n_queries, 1, job.results()[0].n_real)
        return mean_attention(self._runtime, self._sequence_to_edit(job), count, self._chunking())

    def last_pass_outputs(self, hidden: bool) -> Logits:
        self._require_tokens("read the logits")
        return outputs.last_pass_outputs(self._runtime, self._all_beams(), hidden, self._chunking())

    def score(self, tokens: list[int], row: int | None) -> NDArray[np.float32]:
        job = self._only(row, "score")
        self._require_tokens("score", [job])
        return outputs.scores(self._runtime, [(job.results()[0], tokens)], self._chunking())[0]

    def tree_logits(self, tokens: list[int], parents: list[int], row: int | None) -> Logits:
        job = self._only(row, "get_tree_logits")
        self._require_tokens("verify a tree", [job])
        sequence = self._sequence_to_edit(job)
        return tree_logits(self._runtime, sequence, tokens, parents, self._chunking())

    def set_logits(self, logits: Logits) -> None:
        self._require_tokens("set the logits")
        n_rows = len(self.jobs) * self.options.num_beams
        if logits.size != n_rows * self.core.vocab_size:
            raise InputError(
                f"logits has shape {list(logits.shape)}, but must hold "
                f"{n_rows} rows of {self.core.vocab_size} values"
            )
        table = logits.reshape(n_rows, -1)
        for row, highest in enumerate(table.max(1)):
            if not np.isfinite(highest):
                problem = "no finite value" if highest < 0 else highest
                raise InputError(f"row {row} of logits holds {problem}, so no token can be chosen")
        self.given_logits = table

    def set_options(
        self, new: Options, restarts_grammar: bool = False, reseeds: bool = False
    ) -> None:
        old = self.options
        for name in "batch_size", "num_beams", "num_return_sequences":
            if getattr(old, name) != getattr(new, name):
                raise InputError(
                    f"{name} is {getattr(old, name)}, and cannot change in a generator"
                )
        new.check_together()
        sequences = [sequence for job in self.jobs for sequence in job.all_sequences()]
        length = max(map(len, sequences))
        if new.max_length < length:
            raise InputError(
                f"max_length is {new.max_length}, but a row already has {length} tokens"
            )
        self.options = new
        if new.adapter is not old.adapter:
            self.given_logits = None
        if restarts_grammar:
            for sequence in sequences:
                sequence.restart_grammar()
        for index, job in enumerate(self.jobs):
            job.set_options(new)
            if reseeds:
                job.random = RandomStream.of_row(new.random_seed, index)
            if (new.max_length, new.slides) != (old.max_length, old.slides):
                if job.beams and job.stop_reason == "length":
                    job.next_token = None
                job.note_if_full()

    def extend_padded(self, tokens: NDArray[np.int32], row: int | None) -> list[Extension]:
        is_first = not any(job.sequence.n_real for job in self._selected(row))
        n_prompts = self.options.batch_size if row is None else 1
        return self.extend(split_padding(tokens, n_prompts, self.core.token_ids, is_first), row)

    def extend(self, prompts: list[Padded], row: int | None) -> list[Extension]:
        """Add each prompt's tokens to all the rows that are samples of that prompt."""
        jobs = self._selected(row)
        parts = {}
        for index, job in enumerate(jobs):
            part = prompts[index * len(prompts) // len(jobs)]
            # A row that gets nothing stays as it is. Padding alone is no reason to give up beams.
            if part.tokens or (any(part) and not job.beams):
                parts[job] = part

        def extend(job: Job, sequence: Sequence) -> None:
            before, tokens, after = parts[job]
            sequence.pad(before)
            self._note_new_turn(sequence, tokens)
            sequence.append(tokens)
            sequence.pad(after)

        return self._extend({job: sum(map(len, part)) for job, part in parts.items()}, extend)

    def extend_with_images(
        self, tokens: list[int], images: Images, row: int | None
    ) -> list[Extension]:
        if self.options.batch_size > 1:
            self._only(row, "a prompt with images")

        def extend(_: Job, sequence: Sequence) -> None:
            self._note_new_turn(sequence, tokens)
            sequence.append(tokens, images)

        return self._extend(dict.fromkeys(self._selected(row), len(tokens)), extend)

    def extend_with_embeddings(
        self, vectors: NDArray[np.float32], row: int | None
    ) -> list[Extension]:
        if self.options.batch_size > 1:
            self._only(row, "append_embeddings")
        by_id = dict(zip(self._runtime.rows.embedding_ids(len(vectors)), vectors, strict=True))
        counts = dict.fromkeys(self._selected(row), len(vectors))
        return self._extend(counts, lambda _, sequence: sequence.append_embeddings(by_id))

    def end_append(self, extensions: list[Extension], states: dict[Sequence, Tensor]) -> None:
        """Go on from the extended sequences, now that the model has run on them."""
        self._note_change()
        for job, sequence, n_tokens in extensions:
            sequence.last_pass = range(len(sequence) - n_tokens, len(sequence))
            if sequence in states:
                kept = KeptStates.of(states[sequence], sequence.last_pass, sequence.row)
                sequence.kept_states = kept
            job.restart(sequence)

    def truncate(self, length: int, row: int | None) -> None:
        length = checked_int("length", length)
        if length > self.length(row):
            holder = "the sequence" if row is None else f"row {row}"
            raise InputError(f"cannot rewind to {length}: {holder} has {self.length(row)} tokens")
        self._note_change()
        for job in self._selected(row):
            sequence = self._sequence_to_edit(job, length)
            sequence.truncate(length)
            job.restart(sequence)

    def compact(self, keep_index: object, row: int | None) -> None:
        self._runtime.architecture.check_compactable()
        job = self._only(row, "compact")
        if job.sequence.row.images and self._runtime.rows.image_rule != CAUSAL:
            raise InputError(
                "cannot compact: the row has an image, whose tokens in this model "
                "see each other or lie in a grid"
            )
        kept = checked_ascending("keep_index", keep_index, len(job.results()[0]))
        sequence = self._sequence_to_edit(job)
        for other in job.live_sequences():
            if other is not sequence:
                other.pause()  # Pages that it shared with this one could not be compacted in place.
        length = kept[-1] + 1 if kept else 0
        outputs.compute_prefix(self._runtime, sequence, length, self._chunking())
        sequence.compact(kept)
        self._note_change()
        job.restart(sequence)

    def begin_step(self) -> list[Job]:
        """Return the jobs that are to get a token."""
        self.termination.check()
        self._require_tokens("generate")
        live = [job for job in self.jobs if self._can_grow(job)]
        if not live:
            self._refuse_unless_ended()
        return live

    def given_rows(self) -> dict[Sequence, RowLogits]:
        """Return each live sequence's part of the logits that `set_logits` has given."""
        assert self.given_logits is not None
        # In reverse, so that a sequence that stands for several beams takes its first row.
        rows = map(RowLogits, self.given_logits[::-1])
        return dict(zip(self._all_beams()[::-1], rows, strict=True))

    def end_step(self, live: list[Job], grown: set[Job]) -> None:
        """Finish a step of the jobs `live`. `grown` has all searches' jobs that gained a token."""
        if not live:
            return
        for job in live:
            if job.error:
                raise InputError(*job.error.args)
        self._note_change()
        if not grown.issuperset(self.jobs):
            self._pad_ended_rows(set(live), grown.intersection(live))

    def _can_grow(self, job: Job) -> bool:
        options = self.options
        return not job.stop_reason and bool(options.slides or job.sequence.room(options.max_length))

    def _refuse_unless_ended(self) -> None:
        if all(job.stop_reason == "eos" for job in self.jobs):
            return
        if self.length() < self.options.max_length:
            raise self._out_of_positions("generate")
        raise InputError(f"cannot generate past max_length, which is {self.options.max_length}")

    def _pad_ended_rows(self, stepped: set[Job], grown: set[Job]) -> None:
        """Keep each ended row as long as the others: first its stop id shows, and then the pad id.

        To the model both are padding, so the row's logits are those of a row that ran alone.
        Beams are never padded.
        """
        pad = self.core.token_ids.pad
        longest = max((len(job.sequence) for job in grown), default=0)
        for job in self.jobs:
            if job not in stepped:
                job.next_token = pad
                job.note_if_full()
            ended_by = job.sequence.ended_by
            if ended_by is not None and pad is not None and len(job.sequence) < longest:
                job.sequence.pad([pad if job.has_shown_end else ended_by])
                job.has_shown_end = True

    def _note_new_turn(self, sequence: Sequence, tokens: list[int]) -> None:
        """Have the grammar start again after the first special token that is to be appended."""
        grammar = self.options.grammar
        if grammar and not grammar.special_ids.isdisjoint(tokens):
            first = next(i for i, token in enumerate(tokens) if token in grammar.special_ids)
            sequence.grammar_starts += (len(sequence.history) + first + 1,)

    def _extend(
        self, counts: dict[Job, int], extend: Callable[[Job, Sequence], None]
    ) -> list[Extension]:
        """Have `extend` add that many tokens to each job's best sequence."""
        self.termination.check()
        for job, count in counts.items():
            self._check_room(job.results()[0], count)
        extensions = []
        for job, count in counts.items():
            sequence = self._with_room(self._sequence_to_edit(job), count)
            extend(job, sequence)
            extensions.append(Extension(job, sequence, count))
        return extensions

    def _sequence_to_edit(self, job: Job, length: int = 0) -> Sequence:
        """Return the job's best sequence of at least that length, or else its best of all."""
        results = job.results()
        sequence = next((each for each in results if len(each) >= length), results[0])
        live = job.sequence.row
        if sequence.row.n_cached == 0 and sequence.row is not live:
            # A finished beam keeps no K/V, but has most of its tokens in common with a live one.
            n_common = common_prefix(live.tokens, sequence.row.tokens)
            n_shared = min(live.n_cached, live.n_before_tree, sequence.n_real, n_common)
            self._runtime.rows.share_prefix(sequence.row, live, n_shared)
        return sequence

    def _check_room(self, sequence: Sequence, count: int) -> None:
        options = self.options
        n_kept = min(len(sequence), options.keep_first) if options.slides else len(sequence)
        if n_kept + count > options.max_length:
            kept = f"the {n_kept} that a slide keeps" if options.slides else n_kept
            raise InputError(
                f"cannot append {count} tokens to {kept}: max_length is {options.max_length}"
            )
        if not options.slides and count > sequence.room(options.max_length):
            raise self._out_of_positions(f"append {count} tokens")

    def _with_room(self, sequence: Sequence, count: int) -> Sequence:
        """Return the sequence itself, or a slid copy to take its place if the append succeeds."""
        max_length = self.options.max_length
        if count <= sequence.room(max_length):
            return sequence
        slid = sequence.fork()
        slid.slide(self.options.keep_first, max(max_length // 2 - count, 0))
        return slid

    def _out_of_positions(self, action: str) -> InputError:
        return InputError(
            f"cannot {action}: compacted tokens keep their positions, and the model has "
            f"{self._runtime.rows.n_positions}; rewind, or use context_overflow='slide'"
        )

    def _note_change(self) -> None:
        self.given_logits = None
        self.stream_stop = None

    def _chunking(self) -> Chunking:
        return Chunking(self.options.chunk_size, self.termination.check)

    def _job(self, row: int) -> Job:
        return self.jobs[checked_int("row", row, high=len(self.jobs) - 1)]

    def _selected(self, row: int | None) -> list[Job]:
        return self.jobs if row is None else [self._job(row)]

    def _only(self, row: int | None, method: str) -> Job:
        jobs = self._selected(row)
        if len(jobs) > 1:
            raise InputError(f"the generator has {len(jobs)} rows, so {method} needs row=")
        return jobs[0]

    def _one_per_beam(self, job: Job) -> list[Sequence]:
        """Return num_beams sequences. Where fewer are live, the last stands for the rest."""
        live = job.live_sequences()
        return live + [live[-1]] * (self.options.num_beams - len(live))

    def _all_beams(self) -> list[Sequence]:
        return [sequence for job in self.jobs for sequence in self._one_per_beam(job)]

    def _require_tokens(self, action: str, jobs: list[Job] | None = None) -> None:
        for job in jobs or self.jobs:
            if not job.sequence.n_real:
                name = f"row {self.jobs.index(job)}" if len(self.jobs) > 1 else "the sequence"
                raise InputError(f"cannot {action}: {name} is empty; call append_tokens first")
