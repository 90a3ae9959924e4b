"""The state of an engine and its requests. Every method here runs in a transaction."""

import weakref
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvext.arguments import check_one_beam
from kvext.checks import INT32_MAX
from kvext.config import engine_batch_size
from kvext.core import ModelCore
from kvext.engine.events import (
    EngineErrorCode,
    EngineEvent,
    EngineEventFlags,
    FinishReason,
    TurnUsage,
)
from kvext.errors import CacheFullError, InputError
from kvext.options import Options
from kvext.record import Record
from kvext.scheduling.scheduler import Scheduler
from kvext.search.job import Job
from kvext.search.randomness import RandomStream
from kvext.search.sequence import Sequence
from kvext.search.step import Outcome
from kvext.text.reply import Reply


@dataclass(frozen=True)
class TurnSettings:
    """Holds a turn's options, and the two settings that only a conversation can resolve."""

    options: Options
    min_generated: int = 0
    seed: int | None = None  # With None, the request's random stream goes on.


class _Turn(NamedTuple):
    number: int
    job: Job
    start: int  # the conversation's length before this turn's prompt
    n_prompt: int


class Conversation(Record):
    """Holds one request's tokens over all its turns, and the turn that is running."""

    def __init__(self, engine: "EngineState", request: object, max_tokens: int) -> None:
        self.engine = engine
        self.request = weakref.ref(request)  # The conversation ends when its user drops this.
        self.max_tokens = max_tokens
        self.sequence = Sequence(engine.core.runtime.rows)
        self.random = RandomStream.of_row(engine.core.defaults.random_seed, 0)
        self.turn: _Turn | None = None
        self.turn_starts: dict[int, int] = {}  # by the turn's number
        self.n_turns = 0
        self.is_closed = False


class EngineState(Record):
    """Runs conversations' turns on a scheduler, and queues their events."""

    growing = ("events",)

    def __init__(self, core: ModelCore) -> None:
        self.core = core
        batch_size = engine_batch_size(core.description.genai)
        self.scheduler = Scheduler(core.runtime, batch_size, core.defaults.chunk_size, streams=True)
        self.events: list[EngineEvent] = []  # those that have not been taken yet
        self.n_proposed = 0  # draft tokens
        self.n_accepted = 0
        self._track = core.runtime.transactions.track
        self._conversations: dict[Job, Conversation] = {}  # for each job in the scheduler

    def begin_turn(self, conversation: Conversation, tokens: list[int], turn: TurnSettings) -> int:
        self._require_idle(conversation, "begin a turn")
        sequence = conversation.sequence
        options = _resolved(turn, len(sequence), len(tokens), conversation.max_tokens)
        codec = self.core.codec if options.stop else None  # Only stop strings need the text.
        self._track(self, self.scheduler, conversation, sequence)
        if turn.seed is not None:
            conversation.random = RandomStream.of_row(turn.seed, 0)
        start = len(sequence)
        number = conversation.n_turns = conversation.n_turns + 1
        conversation.turn_starts = conversation.turn_starts | {number: start}
        job = Job(self.core, options, conversation.random, sequence)
        context = [*sequence.tokens[-16:], *tokens]
        job.begin_reply(tokens, Reply(codec, context, options.max_new_tokens, options.stop))
        conversation.turn = _Turn(number, job, start, len(tokens))
        self._conversations = self._conversations | {job: conversation}
        self.scheduler.add([job])
        return number

    def cancel_turn(self, conversation: Conversation, number: int) -> bool:
        _require_open(conversation, "cancel a turn")
        turn = conversation.turn
        if not (turn and turn.number == number):
            return False
        self._track(self, self.scheduler, turn.job)
        self.events.append(self._end_turn(conversation, None, FinishReason.CANCELLED))
        return True

    def rewind(self, conversation: Conversation, number: int) -> None:
        self._require_idle(conversation, "rewind")
        starts = conversation.turn_starts
        if number not in starts:
            raise InputError(f"turn_id is {number}, but the request has no such turn")
        self._track(conversation, conversation.sequence)
        conversation.sequence.truncate(starts[number])
        conversation.turn_starts = {each: starts[each] for each in starts if each < number}

    def propose(self, conversation: Conversation, tokens: list[int]) -> None:
        _require_open(conversation, "propose draft tokens")
        job = conversation.turn and conversation.turn.job
        if not (job and job.reply and job.reply.tokens):
            raise InputError("draft tokens can be proposed only once a turn has generated a token")
        self._track(self, job)
        job.proposed = tokens
        self.n_proposed += len(tokens)

    def close(self, conversation: Conversation) -> None:
        """End the conversation, and drop its events. Its pages are the caller's to free."""
        self._track(self, self.scheduler, conversation)
        if conversation.turn:
            self._remove_turn(conversation, conversation.turn)
        conversation.is_closed = True
        request = conversation.request()
        self.events = [event for event in self.events if event.request is not request]

    def has_work(self) -> bool:
        for conversation in self._conversations.values():
            if conversation.request() is None:
                self.close(conversation)
        return bool(self.events or self._conversations)

    def step(self) -> None:
        """Run one forward pass, unless events are still waiting to be taken."""
        if not self.has_work() or self.events:
            return
        self._track(self, self.scheduler, *self.scheduler.running())
        for outcome in self.scheduler.step():
            job = outcome.job
            self.n_accepted += job.n_accepted
            job.n_accepted = 0
            if job in self._conversations:  # A finaliser may have closed it during the step.
                self.events.append(self._event(self._conversations[job], outcome))

    def _event(self, conversation: Conversation, outcome: Outcome) -> EngineEvent:
        assert conversation.turn
        job, token, has_ended = outcome
        if not has_ended:
            number = conversation.turn.number
            return EngineEvent(EngineEventFlags.TOKEN, conversation.request(), number, token)
        if not job.error:
            return self._end_turn(conversation, token, _finish_reason(job))
        code = EngineErrorCode.ENGINE_EXECUTION_FAILURE
        if isinstance(job.error, CacheFullError):
            code = EngineErrorCode.REQUEST_UNSERVICEABLE
        ending = self._end_turn(conversation, None, FinishReason.FAILED)
        flags = ending.flags | EngineEventFlags.FAILED
        return ending._replace(flags=flags, error_code=code, error_message=str(job.error))

    def _end_turn(
        self, conversation: Conversation, token: int | None, reason: FinishReason
    ) -> EngineEvent:
        turn = conversation.turn
        assert turn
        assert turn.job.reply
        self._track(conversation)
        self._remove_turn(conversation, turn)
        conversation.sequence.forget_logits()
        flags = EngineEventFlags.TURN_FINISHED
        if token is not None:
            flags |= EngineEventFlags.TOKEN
        n_cached = max((turn.job.n_reused or 0) - turn.start, 0)
        usage = TurnUsage(turn.n_prompt, len(turn.job.reply.tokens), n_cached)
        stop_index = turn.job.reply.stops.index
        return EngineEvent(
            flags, conversation.request(), turn.number, token, reason, stop_index, usage=usage
        )

    def _remove_turn(self, conversation: Conversation, turn: _Turn) -> None:
        self.scheduler.remove([turn.job])
        self._conversations = self._conversations.copy()
        del self._conversations[turn.job]
        conversation.turn = None

    def _require_idle(self, conversation: Conversation, action: str) -> None:
        _require_open(conversation, action)
        if conversation.turn:
            raise InputError(f"cannot {action}: turn {conversation.turn.number} has not finished")
        if any(event.request is conversation.request() for event in self.events):
            raise InputError(f"cannot {action}: run the engine first, to take the request's events")


def _require_open(conversation: Conversation, action: str) -> None:
    if conversation.is_closed:
        raise InputError(f"cannot {action}: this request is closed")


def _resolved(turn: TurnSettings, n_before: int, n_prompt: int, max_tokens: int) -> Options:
    """Return the options for a turn with a prompt of that length, or raise if it cannot run."""
    options = replace(turn.options, max_length=min(turn.options.max_length, max_tokens))
    if not n_prompt:
        raise InputError("tokens is empty, but must hold at least one id")
    if options.max_new_tokens < turn.min_generated:
        raise InputError(
            f"min_generated_tokens is {turn.min_generated}, but must not exceed "
            f"max_generated_tokens, which is {options.max_new_tokens}"
        )
    check_one_beam(options)
    if n_before + n_prompt >= options.max_length:
        raise InputError(
            f"cannot add {n_prompt} tokens to {n_before}: they must leave room for one "
            f"more within max_session_tokens, which is {options.max_length}"
        )
    if not turn.min_generated:
        return options
    return replace(options, min_length=min(n_before + n_prompt + turn.min_generated, INT32_MAX))


def _finish_reason(job: Job) -> FinishReason:
    if job.stop_reason == "stop":
        return FinishReason.STOP_STRING
    if job.stop_reason == "eos":
        return FinishReason.EOS
    if job.reply and job.reply.stop_reason:
        return FinishReason.MAX_GENERATED_TOKENS
    return FinishReason.MAX_SESSION_TOKENS
