"""The state behind an engine and its requests. A session is one request's turns so far."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvext.checks import INT32_MAX
from kvext.core import ModelCore
from kvext.engine.events import (
    EngineErrorCode,
    EngineEvent,
    EngineEventFlags,
    FinishReason,
    TurnUsage,
)
from kvext.errors import CacheFullError, InputError
from kvext.nn.adapter import Adapter
from kvext.scheduling.prompts import DEFAULT_BATCH_SIZE, one_beam_options
from kvext.scheduling.scheduler import Job, Scheduler
from kvext.search.guidance import Grammar
from kvext.search.randomness import RandomStream
from kvext.search.request import Request, Setup
from kvext.search.sequence import Sequence
from kvext.text.reply import Reply


@dataclass(frozen=True)
class TurnTerms:
    """A limit of 0 is none."""

    search: tuple[tuple[str, Any], ...] = ()
    max_generated: int = 0
    min_generated: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    grammar: Grammar | None = None
    adapter: Adapter | None = None


def default_terms(model: ModelCore) -> TurnTerms:
    return TurnTerms(adapter=model.own_adapter)


@dataclass
class _Turn:
    number: int
    job: Job
    terms: TurnTerms
    start: int  # the sequence's length behind the prompt
    n_prompt: int
    n_computed_before: int
    n_cached: int = 0
    n_reported: int = 0  # of its generated tokens


class Session:
    def __init__(self, sessions: "Sessions", face: object, max_tokens: int) -> None:
        self.sessions, self.max_tokens = sessions, max_tokens
        self.face = weakref.ref(face)  # its public Request; the session ends when that is dropped
        self.sequence = Sequence(sessions.model.runtime.rows)
        self.turn: _Turn | None = None
        self.is_closed = False
        self._random = RandomStream.of_row(sessions.model.search_defaults.random_seed, 0)
        self._starts: dict[int, int] = {}  # each turn's, by its number
        self._n_turns = 0

    def begin_turn(self, tokens: list[int], terms: TurnTerms) -> int:
        self._require_idle("begin a turn")
        model, sequence, search = self.sessions.model, self.sequence, dict(terms.search)
        length = len(sequence) + len(tokens)
        if not tokens:
            raise InputError("tokens is empty, but must hold at least one id")
        if 0 < terms.max_generated < terms.min_generated:
            raise InputError(
                f"min_generated_tokens is {terms.min_generated}, but must not exceed "
                f"max_generated_tokens, which is {terms.max_generated}"
            )
        if terms.min_generated:
            search["min_length"] = min(length + terms.min_generated, INT32_MAX)
        search["max_length"] = min(search.get("max_length", INT32_MAX), self.max_tokens)
        options = one_beam_options(
            model.search_defaults, search, model.context_length, model.vocab_size
        )
        if length >= options.max_length:
            raise InputError(
                f"cannot add {len(tokens)} tokens to {len(sequence)}: they must leave room for one "
                f"more within max_session_tokens, which is {options.max_length}"
            )
        if terms.stop:
            model.codec  # noqa: B018  (raises now if the model has no tokenizer)

        seed = terms.seed if terms.seed is not None else search.get("random_seed")
        if seed is not None:
            self._random = RandomStream.of_row(int(seed), 0)
        self._n_turns += 1
        self._starts[self._n_turns] = len(sequence)
        sequence.extend(tokens)
        sequence.trail.starts = (len(sequence.trail.entries),)
        setup = replace(
            model.default_setup(), options=options, grammar=terms.grammar, adapter=terms.adapter
        )
        job = self._job(setup, terms, length)
        self.turn = _Turn(self._n_turns, job, terms, length, len(tokens), sequence.row.n_computed)
        self.sessions.start(self, job)
        return self._n_turns

    def _job(self, setup: Setup, terms: TurnTerms, start: int) -> Job:
        """Whatever tokens follow `start` are its reply so far."""
        codec, tokens = self.sessions.model.codec if terms.stop else None, self.sequence.tokens
        reply = Reply(
            codec, tokens[:start][-16:].tolist(), terms.max_generated or INT32_MAX, terms.stop
        )
        for token in tokens[start:]:
            reply.add(token)
        return Job(Request(setup, self._random, self.sequence), reply)

    def take_back(self, turn: _Turn, n_reported: int) -> None:
        """Go on from the last token that was reported, after a step was cut short."""
        self.sequence.truncate(turn.start + n_reported)
        job = self._job(turn.job.request.setup, turn.terms, turn.start)
        self.turn = replace(turn, job=job, n_reported=n_reported)
        self.sessions.start(self, job)

    def cancel_turn(self, number: int) -> bool:
        self._require_open("cancel a turn")
        if not (self.turn and self.turn.number == number):
            return False
        self.sessions.events.append(self._ending(self.turn, None, FinishReason.CANCELLED))
        return True

    def rewind(self, number: int) -> None:
        self._require_idle("rewind")
        if number not in self._starts:
            raise InputError(f"turn_id is {number}, but the request has no such turn")
        self.sequence.truncate(self._starts[number])
        self._starts = {
            earlier: start for earlier, start in self._starts.items() if earlier < number
        }

    def propose(self, tokens: list[int]) -> None:
        self._require_open("propose draft tokens")
        if not (self.turn and self.turn.n_reported):
            raise InputError("draft tokens can be proposed only once a turn has generated a token")
        self.turn.job.request.speculator.proposed = tokens
        self.sessions.n_proposed += len(tokens)

    def close(self) -> None:
        if self.turn:
            self._leave(self.turn)
        self.is_closed = True
        self.sessions.forget(self)

    def event(self) -> EngineEvent:
        """Of the step that has just moved its turn."""
        assert self.turn
        turn, job = self.turn, self.turn.job
        token = job.reply.tokens[-1] if len(job.reply.tokens) > turn.n_reported else None
        if not turn.n_reported:
            turn.n_cached = max(
                turn.n_prompt - (self.sequence.row.n_computed - turn.n_computed_before), 0
            )
        turn.n_reported = len(job.reply.tokens)
        if job.error:
            is_full = isinstance(job.error, CacheFullError)
            code = (
                EngineErrorCode.REQUEST_UNSERVICEABLE
                if is_full
                else EngineErrorCode.ENGINE_EXECUTION_FAILURE
            )
            ending = self._ending(turn, None, FinishReason.FAILED)
            flags = ending.flags | EngineEventFlags.FAILED
            return replace(ending, flags=flags, error_code=code, error_message=str(job.error))
        if not job.has_ended:
            return EngineEvent(EngineEventFlags.TOKEN, self.face(), turn.number, token)
        if job.reply.stop_reason:
            reason = (
                FinishReason.STOP_STRING
                if job.reply.stops.found
                else FinishReason.MAX_GENERATED_TOKENS
            )
        else:
            reason = (
                FinishReason.EOS if job.stop_reason == "eos" else FinishReason.MAX_SESSION_TOKENS
            )
        return self._ending(turn, token, reason)

    def _ending(self, turn: _Turn, token: int | None, reason: FinishReason) -> EngineEvent:
        self._leave(turn)
        reply, flags = turn.job.reply, EngineEventFlags.TURN_FINISHED
        return EngineEvent(
            flags if token is None else flags | EngineEventFlags.TOKEN,
            self.face(),
            turn.number,
            token,
            reason,
            reply.stops.index,
            usage=TurnUsage(turn.n_prompt, len(reply.tokens), turn.n_cached),
        )

    def _leave(self, turn: _Turn) -> None:
        self.sessions.stop(turn.job)
        self.turn = self.sequence.logits = self.sequence.ahead = None

    def _require_open(self, action: str) -> None:
        if self.is_closed:
            raise InputError(f"cannot {action}: this request is closed")

    def _require_idle(self, action: str) -> None:
        self._require_open(action)
        if self.turn:
            raise InputError(f"cannot {action}: turn {self.turn.number} has not finished")
        if any(event.request is self.face() for event in self.sessions.events):
            raise InputError(f"cannot {action}: run the engine first, to take the request's events")


class Sessions:
    def __init__(self, model: ModelCore) -> None:
        self.model = model
        self.scheduler = self._new_scheduler()
        self.events: deque[EngineEvent] = deque()  # not yet taken
        self.n_proposed = self.n_accepted = 0  # draft tokens
        self._running: dict[Job, Session] = {}
        # Least recently used first.
        self._resident: weakref.WeakKeyDictionary[Session, None] = weakref.WeakKeyDictionary()

    def start(self, session: Session, job: Job) -> None:
        self._resident.pop(session, None)
        self._resident[session], self._running[job] = None, session
        self.scheduler.add(job)

    def stop(self, job: Job) -> None:
        self.scheduler.cancel(job)
        self._running.pop(job, None)

    def forget(self, session: Session) -> None:
        self._resident.pop(session, None)
        self.events = deque(event for event in self.events if event.request is not session.face())
        self.model.runtime.rows.uncache(session.sequence.row, 0)

    def savepoint(self) -> Callable[[], None]:
        """A function that takes the turns and the events back to how they are now."""
        events = self.events.copy()
        turns = [(s, s.turn, s.turn.n_reported) for s in self._running.values() if s.turn]

        def restore() -> None:
            self.scheduler, self._running, self.events = self._new_scheduler(), {}, events.copy()
            for session, turn, n_reported in turns:
                session.take_back(turn, n_reported)

        return restore

    def _new_scheduler(self) -> Scheduler:
        chunk_size = self.model.search_defaults.chunk_size
        return Scheduler(self.model.runtime, DEFAULT_BATCH_SIZE, chunk_size)

    def has_work(self) -> bool:
        for session in [s for s in self._running.values() if s.face() is None]:
            session.close()
        return bool(self.events or self._running)

    def step(self) -> None:
        """One forward pass, unless events are still waiting to be taken."""
        if self.has_work() and not self.events:
            for job in self.scheduler.step(self._evict):
                speculator = job.request.speculator
                self.n_accepted, speculator.n_accepted = self.n_accepted + speculator.n_accepted, 0
                self.events.append(self._running[job].event())

    def _evict(self) -> bool:
        """A request between turns gives up its pages before any running one is paused."""
        for session in self._resident:
            if not session.turn and session.sequence.row.n_cached:
                self.model.runtime.rows.uncache(session.sequence.row, 0)
                return True
        return False
