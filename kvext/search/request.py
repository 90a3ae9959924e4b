"""One request's whole state, and the step that a generator and the scheduler both take with it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvext.cache.planner import common_prefix
from kvext.errors import InputError
from kvext.nn.adapter import Adapter
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Runtime
from kvext.sampling.inputs import Sample, SamplingInput
from kvext.sampling.processing import Processing
from kvext.sampling.sampler import sample_each
from kvext.search.beams import BeamLane
from kvext.search.guidance import Grammar, Guide, Mask, masks
from kvext.search.lane import Lane, LaneState, SingleLane
from kvext.search.options import SearchOptions
from kvext.search.randomness import RandomStream
from kvext.search.sequence import APPENDED, Sequence
from kvext.search.speculation import Speculation, Speculator
from kvext.settings import Settings
from kvext.text.token_ids import TokenIds


@dataclass(frozen=True)
class Setup:
    """How a request is to be continued."""

    runtime: Runtime
    ids: TokenIds
    options: SearchOptions
    grammar: Grammar | None = None
    speculation: Speculation = field(default_factory=Speculation)
    adapter: Adapter | None = None

    def check(self) -> None:
        """What can be checked only once everything has been set."""
        self.options.check_together()
        if self.speculation and self.options.num_beams > 1:
            raise InputError(
                f"num_beams is {self.options.num_beams}, but speculation needs one beam"
            )


class Request:
    """One prompt that is being continued. Its state is its lane's and its random stream's: the
    grammar's state and the drafts are derived from the tokens, as K/V is."""

    def __init__(
        self, setup: Setup, random: RandomStream, sequence: Sequence | None = None
    ) -> None:
        """With a sequence, it goes on from there."""
        self.setup, self.random = setup, random
        rows, options = setup.runtime.rows, setup.options
        sequence = Sequence(rows) if sequence is None else sequence
        start = sequence, options, setup.ids, random
        self.lane: Lane = BeamLane(*start, rows) if options.num_beams > 1 else SingleLane(*start)
        self._adopt(sequence)
        self.guide = setup.grammar and Guide(setup.grammar)
        self.speculator = Speculator(setup.runtime, setup.speculation, options.max_length)

    def state(self) -> LaneState:
        """Its distinct sequences, and all else as JSON. Forking and saving both take this."""
        sequences, values = self.lane.state()
        return sequences, values | {"random": self.random.state()}

    def resume(self, sequences: list[Sequence], values: Settings) -> None:
        for sequence in sequences:
            self._adopt(sequence)
        self.lane.resume(sequences, values)
        self.random.resume(values.section("random"))

    def fork(self) -> "Request":
        sequences, values = self.state()
        twin = Request(self.setup, RandomStream(0))
        values["random"] = self.random.fork().state()
        twin.resume([sequence.fork() for sequence in sequences], Settings(values, "a fork"))
        return twin

    def with_setup(self, setup: Setup, restarts_grammar: bool) -> "Request":
        """The same request, going on in another way. It takes over this one's sequences."""
        sequences, values = self.state()
        successor = Request(setup, RandomStream(0))
        successor.resume(sequences, Settings(values, "a request"))
        for sequence in sequences:
            sequence.ahead = None
        for sequence in sequences if restarts_grammar else ():
            sequence.trail.starts = (len(sequence.trail.entries),)
        return successor

    def _adopt(self, sequence: Sequence) -> None:
        if sequence.row.adapter is not self.setup.adapter:
            sequence.logits = sequence.ahead = None
            self.setup.runtime.rows.set_adapter(sequence.row, self.setup.adapter)

    def questions(
        self, logits: Mapping[Sequence, RowLogits], allowed: Mapping[Sequence, Mask]
    ) -> list[SamplingInput]:
        greedy = [
            SamplingInput(logits[sequence], self._processing(sequence, allowed.get(sequence)))
            for sequence in self.lane.sequences
        ]
        return self.lane.ask(greedy)

    def _processing(self, sequence: Sequence, allowed: Mask | None) -> Processing | None:
        """Padding never counts. Tokens that were compacted or slid away count for min_length."""
        options = self.setup.options
        is_short = len(sequence.trail.entries) < options.min_length
        has_history = options.repetition_penalty != 1 or options.no_repeat_ngram_size
        added = _additions(sequence, options)
        if not (is_short or has_history or added or allowed is not None):
            return None
        banned, seen = list(self.setup.ids.eos) if is_short else [], None
        if has_history:
            tokens = np.array(sequence.row.tokens)  # negative where an embedding stands
            seen = tokens[tokens >= 0]
            banned += _repeats(tokens, options.no_repeat_ngram_size)
        return Processing(allowed, seen, options.repetition_penalty, banned, added)


def _additions(
    sequence: Sequence, options: SearchOptions
) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None:
    """The bias, less the penalties for generated tokens that the row still has."""
    has_penalty = options.presence_penalty or options.frequency_penalty
    if not (has_penalty or options.logit_bias):
        return None
    added = dict(options.logit_bias)
    if has_penalty:
        entries, indices = sequence.trail.entries, sequence.trail.indices
        for token, count in Counter(map(entries.__getitem__, indices)).items():
            if token != APPENDED:
                penalty = options.presence_penalty + count * options.frequency_penalty
                added[token] = added.get(token, 0) - penalty
    return np.array(list(added), np.int64), np.array(list(added.values()), np.float32)


def _repeats(tokens: NDArray[np.int32], size: int) -> list[int]:
    """The tokens that would complete an n-gram that has already occurred."""
    if not 0 < size <= len(tokens):
        return []
    ngrams = sliding_window_view(tokens, size)
    ends = ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1]
    return list(ends[ends >= 0])


def allowed_by_grammars(
    requests: Iterable[Request],
) -> tuple[dict[Sequence, Mask], dict[Request, InputError]]:
    """Each guided sequence's mask, and the error of any request whose grammar has failed."""
    guided = [(r, s, r.guide) for r in requests if r.guide for s in dict.fromkeys(r.lane.sequences)]
    allowed: dict[Sequence, Mask] = {}
    failed: dict[Request, InputError] = {}
    for (request, sequence, _), mask in zip(
        guided, masks([(g, s) for _, s, g in guided]), strict=True
    ):
        if isinstance(mask, InputError):
            failed[request] = mask
        else:
            allowed[sequence] = mask
    return allowed, failed


def chosen_for(
    requests: Iterable[Request],
    logits: Mapping[Sequence, RowLogits],
    allowed: Mapping[Sequence, Mask],
) -> dict[Request, list[Sample] | InputError]:
    """What each request's lane is to advance with, all chosen at once."""
    asked = {request: request.questions(logits, allowed) for request in requests}
    answers = iter(sample_each([question for own in asked.values() for question in own]))
    found: dict[Request, list[Sample] | InputError] = {}
    for request, questions in asked.items():
        own: list[Any] = list(itertools.islice(answers, len(questions)))
        found[request] = own
        for answer in own:
            if isinstance(answer, InputError):
                found[request] = answer
    return found


class Savepoint:
    """Takes back an edit that was cut short, at whatever point: Ctrl-C can come between any two
    lines. It is cheap because a request's arrays and lists are only ever extended or replaced."""

    def __init__(self, owner: object, requests: list[Request]) -> None:
        self._rows = requests[0].setup.runtime.rows
        sequences = [s for request in requests for s in request.lane.state()[0]]
        holders = [owner, *(r.lane for r in requests), *(s.trail for s in sequences)]
        self._attributes = [(holder, vars(holder).copy()) for holder in holders]
        # A drafted chain is not kept, or its pages could not go to make room.
        self._attributes += [(s, vars(s) | {"ahead": None}) for s in sequences]
        self._contents = [(s.row, s.row.tokens, s.row.embeddings, s.row.gaps) for s in sequences]
        self._adapters = [(s.row, s.row.adapter) for s in sequences]
        self._lengths: list[tuple[Any, int]] = [
            (values, len(values))
            for s in sequences
            for values in (s.tokens, s.padding, s.row.tokens, s.trail.entries, s.trail.indices)
        ]
        bits = [r.random.numbers.bit_generator for r in requests if r.setup.options.samples]
        self._random_states = [(each, each.state) for each in bits]

    def restore(self) -> None:
        """It may be cut short itself, and then be called again."""
        for values, length in self._lengths:
            del values[length:]
        for bits, state in self._random_states:
            bits.state = state
        for row, tokens, embeddings, gaps in self._contents:
            # Its K/V is for the edited tokens, and holds as far as those are the same.
            moved = [index for index, _ in set(gaps) ^ set(row.gaps)]
            self._rows.uncache(row, min([common_prefix(tokens, row.tokens), *moved]))
            row.tokens, row.embeddings, row.gaps = tokens, embeddings, gaps
        for row, adapter in self._adapters:
            self._rows.set_adapter(row, adapter)
        for holder, attributes in reversed(self._attributes):  # the owner last
            vars(holder).update(attributes)
