"""Continuous batching: rows join and leave at each step, and results leave in input order."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvext.errors import CacheFullError, InputError
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Pace
from kvext.search.choosing import outcomes
from kvext.search.lane import SingleLane
from kvext.search.options import SearchOptions
from kvext.search.processing import processing_for
from kvext.search.question import Choice, Question
from kvext.search.randomness import RandomStream
from kvext.search.sequence import Sequence
from kvext.search.setup import Setup
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream

_DEFAULT_ROWS = 32
_BACKLOG = 16  # results that may wait behind a slow one, for each row of the batch


class Request(NamedTuple):
    tokens: list[int]
    max_new_tokens: int
    stream: int  # which of the seed's random streams it draws from


@dataclass(frozen=True)
class Result:
    tokens: list[int]  # the new ones
    text: str | None  # None if the model has no tokenizer
    stop_reason: str  # "eos", "length" or "stop"


Outcome = Result | Exception
Decode = Callable[[list[int]], str]


def batch_options(
    defaults: SearchOptions, changes: dict[str, Any], context_length: int
) -> SearchOptions:
    options = defaults.updated({"batch_size": _DEFAULT_ROWS} | changes, context_length)
    for name in "num_beams", "num_return_sequences":
        if (count := getattr(options, name)) > 1:
            raise InputError(f"{name} is {count}, but many prompts are run with only 1 each")
    return options


def clear_of(fields: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """A record's own fields, with a prefix on any name that a result's would clash with."""
    renamed: dict[str, Any] = {}
    for name, value in fields.items():
        if name in ours:
            while name in ours or name in fields or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def _until_failure(
    requests: Iterable[Request | Exception], failures: list[Exception]
) -> Iterator[Request | Exception]:
    try:
        for request in requests:  # noqa: UP028  (`yield from` would close the caller's iterator)
            yield request
    except Exception as error:
        failures.append(error)


class _Job:
    def __init__(
        self, request: Request, setup: Setup, stops: StopStrings, decode: Decode | None
    ) -> None:
        self._setup, self._limit, self._stops = setup, request.max_new_tokens, stops
        self._sequence = sequence = Sequence(setup.runtime.rows)
        sequence.extend(request.tokens)
        self.row = sequence.row
        random = RandomStream.of_row(setup.options.random_seed, request.stream)
        self._lane = SingleLane(sequence, setup.options, setup.ids, random)
        self._stream = TextStream(decode, after=request.tokens[-16:]) if decode else None
        self._tokens: list[int] = []
        self._text = ""

    def ask(self, logits: RowLogits) -> Question:
        processing = processing_for(self._sequence, self._setup.options, self._setup.ids.eos, None)
        return self._lane.ask([Question(logits, processing)])[0]

    def advance(self, choice: Choice | InputError) -> Outcome | None:
        sequence, is_stored = self._sequence, False
        if self._limit > 0:
            if isinstance(choice, InputError):
                return choice
            is_stored = self._lane.advance([choice])
        new = self._lane.next_tokens() if is_stored else []
        self._tokens += new
        reason = sequence.stop_reason or ("length" if len(self._tokens) == self._limit else "")
        if self._stream:
            piece = "".join(map(self._stream.add, new)) + (self._stream.flush() if reason else "")
            self._text += self._stops.add(piece, is_last=bool(reason))
            reason = "stop" if self._stops.found else reason
        text = self._text if self._stream else None
        return Result(self._tokens, text, reason) if reason else None


class ContinuousBatch:
    """The oldest unfinished jobs run. In a full pool the newest give up their pages, so the oldest
    always gets on, or else could not even alone."""

    def __init__(self, setup: Setup, stops: StopStrings, decode: Decode | None) -> None:
        self._setup, self._stops, self._decode = setup, stops, decode
        self._runtime = setup.runtime
        self._width = setup.options.batch_size  # how many may run now
        self._unfinished: dict[int, _Job] = {}  # by number, oldest first
        self._outcomes: dict[int, Outcome] = {}
        self.on_step: Callable[[int], None] = lambda n_new_tokens: None

    def run(self, requests: Iterable[Request | Exception]) -> Generator[Outcome, None, None]:
        """An error among the requests keeps its place among the outcomes. One that reading them
        raises is raised in its turn."""
        failures: list[Exception] = []
        numbered = enumerate(_until_failure(requests, failures))
        backlog = _BACKLOG * self._setup.options.batch_size
        due: deque[int] = deque()
        try:
            while True:
                while len(self._unfinished) < self._width and len(due) < backlog:
                    if (item := next(numbered, None)) is None:
                        break
                    self._admit(*item)
                    due.append(item[0])
                if not due:
                    break
                if self._unfinished:
                    with self._runtime.exclusive():
                        n_new_tokens = self._step()
                    self.on_step(n_new_tokens)
                while due and due[0] in self._outcomes:
                    yield self._outcomes.pop(due.popleft())
        finally:
            self._runtime.discard(job.row for job in self._unfinished.values())
            self._unfinished.clear()
        if failures:
            raise failures[0]

    def _admit(self, number: int, request: Request | Exception) -> None:
        limit = self._setup.options.max_length
        if isinstance(request, Exception):
            self._outcomes[number] = request
        elif not request.tokens:
            self._outcomes[number] = InputError("the prompt is empty")
        elif len(request.tokens) >= limit:
            self._outcomes[number] = InputError(
                f"the prompt has {len(request.tokens)} tokens, but must leave room for more "
                f"within max_length, which is {limit}"
            )
        else:
            stops = copy.copy(self._stops)
            self._unfinished[number] = _Job(request, self._setup, stops, self._decode)

    def _step(self) -> int:
        running = list(self._unfinished.items())[: self._width]
        # Rows that are decoding come first, and prompts fill what is left of the step.
        rows = sorted((job.row for _, job in running), key=lambda r: len(r.tokens) > r.n_cached + 1)
        pace = Pace(self._setup.options.chunk_size)
        try:
            found = self._runtime.logits(dict.fromkeys(rows, 1), pace, once=True)
        except CacheFullError as error:
            number, newest = running[-1]
            self._runtime.rows.uncache(newest.row, 0)
            if len(running) == 1:
                self._finish(number, CacheFullError(f"with no other prompt running, {error}"))
            else:
                self._width = len(running) - 1
            return 0
        ready = [(number, job) for number, job in running if found[job.row]]
        chosen = outcomes([job.ask(found[job.row][0]) for _, job in ready])
        for (number, job), choice in zip(ready, chosen, strict=True):
            try:
                if result := job.advance(choice):
                    self._finish(number, result)
            except InputError as error:
                self._finish(number, InputError(str(error)))  # without the frames that hold logits
        return len(ready)

    def _finish(self, number: int, outcome: Outcome) -> None:
        self._runtime.rows.uncache(self._unfinished.pop(number).row, 0)
        self._outcomes[number] = outcome
        self._width = min(self._width + 1, self._setup.options.batch_size)
