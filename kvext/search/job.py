"""One prompt that is being continued, with all its state."""

from typing import Self

from kvext.cache.images import Images
from kvext.cache.row import Row
from kvext.cache.tree import Tree
from kvext.core import ModelCore
from kvext.options import Options
from kvext.record import Record, UndoLog
from kvext.runtime.logits import RowLogits
from kvext.sampling.inputs import Ranking, Sample, SamplingInput
from kvext.search.beams import Beam, Beams, n_ranked
from kvext.search.guidance import Guide, Mask
from kvext.search.penalties import processing_for
from kvext.search.randomness import RandomStream
from kvext.search.scoring import Logprobs, Scoring
from kvext.search.sequence import Sequence
from kvext.search.speculation import Speculator
from kvext.text.reply import Reply


class Job(Record):
    """Holds one prompt's options, its sequence or beams, its random stream and any reply.

    A generator has a job for each row. In a scheduler, each job has one beam and a reply.
    """

    growing = ("logprobs",)

    def __init__(
        self, core: ModelCore, options: Options, random: RandomStream, sequence: Sequence
    ) -> None:
        self.core = core
        self.random = random
        self.sequence = sequence  # In a beam search, this is the first live beam's.
        self.beams = Beams((Beam(sequence, 0.0),)) if options.num_beams > 1 else None
        # What the last step gave a generator's row, if that is not the row's last token.
        self.next_token: int | None = None
        self.has_shown_end = False  # whether the stop id stands in the row's padding

        self.reply: Reply | None = None
        self.logprobs: list[Logprobs] = []  # of the reply's tokens, and of a stop id after them
        self.prompt_scoring: Scoring | None = None  # It must finish before the first token.
        self.proposed: list[int] = []  # a caller's own draft for the next pass
        self.n_accepted = 0  # drafted tokens that turned out right
        self.n_reused: int | None = None  # tokens found computed; known from the first token on
        self.error: Exception | None = None
        self.set_options(options)

    def set_options(self, options: Options) -> None:
        core = self.core
        self.options = options
        self.guide: Guide | None = None
        if options.grammar:
            self.guide = Guide(
                options.grammar, core.vocab_size, core.token_ids.eos, core.token_rules.never_chosen
            )
        self.speculator = Speculator(core.runtime, options)
        for sequence in self.all_sequences():
            sequence.row.salt = options.salt
            if sequence.row.adapter is not options.adapter:
                sequence.forget_logits()
                core.runtime.rows.set_adapter(sequence.row, options.adapter)

    @property
    def stop_reason(self) -> str | None:
        if self.beams:
            return self.beams.stop_reason
        return (self.reply and self.reply.stop_reason) or self.sequence.stop_reason

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scoring is not None and not self.prompt_scoring.is_done

    @property
    def has_ended(self) -> bool:
        return bool(self.error or (self.stop_reason and not self.is_scoring))

    def live_sequences(self) -> list[Sequence]:
        """Return the sequences that the next step extends."""
        return [beam.sequence for beam in self.beams.live] if self.beams else [self.sequence]

    def all_sequences(self) -> list[Sequence]:
        """Return the live sequences, and then any finished beams."""
        if self.beams:
            return [beam.sequence for beam in self.beams.live + self.beams.finished]
        return [self.sequence]

    def rows(self) -> list[Row]:
        """Return all the rows that may hold pages for it."""
        rows = [sequence.row for sequence in self.all_sequences()]
        return [*rows, self.prompt_scoring.row] if self.prompt_scoring else rows

    def results(self) -> list[Sequence]:
        """Return the sequences that it would end with now, best first."""
        return self.beams.results(self.options) if self.beams else [self.sequence]

    def begin_reply(self, prompt: list[int], reply: Reply, images: Images = ()) -> None:
        """Append a prompt, for a scheduler to reply to. Any grammar starts after it."""
        self.reply = reply
        self.sequence.append(prompt, images)
        self.sequence.restart_grammar()
        self.sequence.row.n_reused = self.sequence.n_real  # The planner lowers it as it computes.

    def fork(self) -> Self:
        """Return a generator's job in the same state, with a random stream of its own."""
        twin = self.copy()
        twin.random = self.random.fork()
        if self.beams:
            live, finished = (
                tuple(Beam(sequence.fork(), total) for sequence, total in beams)
                for beams in (self.beams.live, self.beams.finished)
            )
            twin.set_beams(Beams(live, finished, self.beams.stop_reason))
        else:
            twin.sequence = self.sequence.fork(keeps_draft=True)
        twin.set_options(self.options)
        return twin

    def log_undo(self, log: UndoLog) -> None:
        super().log_undo(log)
        for sequence in self.all_sequences():
            sequence.log_undo(log)
        if self.options.sampling:
            self.random.log_undo(log)
        if self.reply:
            self.reply.log_undo(log)

    def set_beams(self, beams: Beams) -> None:
        self.beams = beams
        self.sequence = beams.live[0].sequence

    def restart(self, sequence: Sequence) -> None:
        """Go on from an edited sequence alone, and drop any other beams."""
        self.sequence = sequence
        self.next_token = None
        if self.beams:
            self.beams = Beams((Beam(sequence, 0.0),))

    def pause(self) -> None:
        """Give up all pages. The K/V is computed again when it is next needed."""
        for sequence in self.all_sequences():
            sequence.pause()
        if self.prompt_scoring:
            self.core.runtime.rows.pause(self.prompt_scoring.row)

    def speculate(self, sequence: Sequence) -> None:
        """Take a sequence's missing logits from its last draft, or else give it a new draft."""
        logits = sequence.logits_from_draft()
        if logits is not None:
            sequence.set_logits(logits)
            self.n_accepted += 1
            self.speculator.n_accepted += 1
            return
        sequence.drop_draft()
        if self.proposed or self.options.speculates:
            sequence.set_tree(Tree.chain(self.speculator.draft(sequence, self.proposed)))
            self.proposed = []

    def sampling_input(
        self, index: int, logits: RowLogits, allowed: Mask | None = None
    ) -> SamplingInput:
        """Return what the sampler needs for the live sequence at that index."""
        eos = self.core.token_ids.eos
        rules = self.core.token_rules
        if self.guide and allowed is not None:
            allowed = self.guide.without_unwanted_call(allowed, logits)
        sampling = self.options.sampling
        if self.beams:
            sequence, total = self.beams.live[index]
            processing = processing_for(sequence, self.options, eos, rules, allowed)
            ranking = Ranking(n_ranked(self.options, eos), total, self.random.numbers)
            return SamplingInput(logits, processing, sampling, ranking=ranking)
        processing = processing_for(self.sequence, self.options, eos, rules, allowed)
        uniform = self.random.numbers.random() if sampling else 0.0
        return SamplingInput(logits, processing, sampling, uniform)

    def advance(self, samples: list[Sample]) -> int | None:
        """Go on with each live sequence's sample. Return the token that the first has gained."""
        eos = self.core.token_ids.eos
        options = self.options
        sequence = self.sequence
        if self.beams:
            beams, has_grown = self.beams.advanced(samples, options, eos)
            self.set_beams(beams)
            self.next_token = None if has_grown else self.core.token_ids.pad
            self.note_if_full()
            return self.sequence.tokens[-1] if has_grown else None

        token = self.next_token = samples[0].token
        if token in eos:
            sequence.drop_draft()
            sequence.ended_by = token
            self.has_shown_end = False
            return None
        if options.slides and not sequence.room(options.max_length):
            sequence.slide(options.keep_first, options.max_length // 2 - 1)
        sequence.add_generated(token)
        self.note_if_full()
        if self.reply:
            self.reply.add(token)
        return token

    def note_if_full(self) -> None:
        """End the job if it has reached max_length, or reopen it if it no longer has."""
        is_full = not (self.options.slides or self.sequence.room(self.options.max_length))
        if not self.beams:
            self.sequence.is_full = is_full
        elif self.beams.stop_reason != "eos":
            self.beams = self.beams._replace(stop_reason="length" if is_full else None)
