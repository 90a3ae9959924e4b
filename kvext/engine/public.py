"""The Engine's public classes, which validate their arguments and delegate."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from kvext.adapters import Adapters
from kvext.arguments import (
    BATCH_OPTIONS,
    ONE_REPLY,
    sampling_parameters_given,
    with_given_options,
    with_guidance,
)
from kvext.checks import INT32_MAX, checked_int, checked_row_of_ids, checked_type
from kvext.engine.events import EngineCapabilities, EngineEvent
from kvext.engine.state import Conversation, EngineState, TurnSettings
from kvext.errors import InputError
from kvext.model import Model, core_of
from kvext.options import MOST_DRAFT_TOKENS
from kvext.text.stop_strings import checked_stop

T = TypeVar("T")


class RequestOptions:
    """Holds the limit that applies to all of a request's turns together."""

    def __init__(self) -> None:
        self.max_session_tokens = 0

    def set_max_session_tokens(self, count: int) -> None:
        """Limit the tokens of all turns, prompts included. 0 is the model's `max_length`."""
        self.max_session_tokens = checked_int("max_session_tokens", count)


class Request:
    """A conversation, from `Engine.create_request`. It keeps its K/V between turns."""

    conversation: Conversation

    def __init__(self) -> None:
        raise TypeError("a Request must come from Engine.create_request")

    def begin_turn(self, tokens: Any, turn_options: "TurnOptions | None" = None) -> int:
        """Add those ids, and have the engine reply. Return the turn's id: 1, 2 and so on."""
        ids = checked_row_of_ids("tokens", tokens, self.conversation.engine.core.vocab_size)
        checked_type("turn_options", turn_options, TurnOptions | None, "a kvext.TurnOptions")
        turn_options = turn_options or TurnOptions(self)
        if turn_options.request() is not self:
            raise InputError("turn_options was made for another request")
        return self._call(EngineState.begin_turn, ids, _checked_settings(turn_options.settings))

    def cancel_turn(self, turn_id: int) -> bool:
        """End that turn, and return whether it was still running. Its tokens so far stay."""
        return self._call(EngineState.cancel_turn, checked_int("turn_id", turn_id))

    def rewind_to_start_of_turn(self, turn_id: int) -> None:
        """Drop that turn, its prompt included, and all later ones."""
        self._call(EngineState.rewind, checked_int("turn_id", turn_id))

    def set_draft_tokens(self, tokens: Any) -> None:
        """Guess the running turn's next tokens, to be verified in one pass. No token changes."""
        ids = checked_row_of_ids("tokens", tokens, self.conversation.engine.core.vocab_size)
        if len(ids) > MOST_DRAFT_TOKENS:
            raise InputError(f"tokens holds {len(ids)} ids, but the limit is {MOST_DRAFT_TOKENS}")
        self._call(EngineState.propose, ids)

    def close(self) -> None:
        """End any turn, with no event, and release the pages."""
        self._call(EngineState.close)
        self.conversation.engine.core.runtime.discard([self.conversation.sequence.row])

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        engine = self.conversation.engine
        return _transact(engine, lambda: method(engine, self.conversation, *arguments))


class TurnOptions:
    """Holds the options for a request's turns. A turn takes them as they stand when it begins."""

    settings: TurnSettings

    def __init__(self, request: Request) -> None:
        checked_type("request", request, Request, "a kvext.Request")
        self.request = weakref.ref(request)
        self._core = request.conversation.engine.core
        self.reset()

    def set_search_options(self, **options: Any) -> None:
        """Set any of kvext's search options that suit a single sequence."""
        for name in (*BATCH_OPTIONS, "context_overflow", "keep_first"):
            if name in options:
                raise InputError(f"{name} cannot be set for one turn of an engine")
        new = with_given_options(self._core, self.settings.options, options)
        self.settings = replace(self.settings, options=new)

    def set_max_generated_tokens(self, count: int) -> None:
        """End the turn after that many tokens. 0 is no limit."""
        self._set(max_new_tokens=checked_int("max_generated_tokens", count) or INT32_MAX)

    def set_min_generated_tokens(self, count: int) -> None:
        """Allow no end-of-sequence token before that many tokens."""
        count = checked_int("min_generated_tokens", count)
        self.settings = replace(self.settings, min_generated=count)

    def set_do_sample(self, value: bool) -> None:
        self.set_search_options(do_sample=value)

    def set_temperature(self, value: float) -> None:
        self.set_search_options(temperature=value)

    def set_top_k(self, value: int) -> None:
        self.set_search_options(top_k=value)

    def set_top_p(self, value: float) -> None:
        self.set_search_options(top_p=value)

    def set_repetition_penalty(self, value: float) -> None:
        self.set_search_options(repetition_penalty=value)

    def set_no_repeat_ngram_size(self, value: int) -> None:
        self.set_search_options(no_repeat_ngram_size=value)

    def set_seed(self, seed: int) -> None:
        """Reseed the request as the turn begins. Later turns go on with that stream."""
        self.settings = replace(self.settings, seed=checked_int("seed", seed, high=2**64 - 1))

    def clear_seed(self) -> None:
        self.settings = replace(self.settings, seed=None)

    def set_stop_strings(self, strings: Iterable[str]) -> None:
        self._set(stop=tuple(checked_stop(strings)))

    def set_guidance(self, type: str, data: str | dict[str, Any]) -> None:
        new = with_guidance(self._core, self.settings.options, type, data)
        self.settings = replace(self.settings, options=new)

    def clear_guidance(self) -> None:
        self._set(grammar=None)

    def set_active_adapter(self, adapters: Adapters | None, name: str | None) -> None:
        """Run the whole conversation with that adapter. A change computes earlier turns again."""
        self._set(adapter=self._core.adapter(adapters, name))

    def reset(self) -> None:
        self.settings = TurnSettings(self._core.defaults.with_search_options(ONE_REPLY))

    def _set(self, **changes: Any) -> None:
        self.settings = replace(self.settings, options=replace(self.settings.options, **changes))


def _checked_settings(settings: TurnSettings) -> TurnSettings:
    """Refuse, as onnxruntime-genai does, a sampling parameter that would have no effect."""
    options = settings.options
    if not options.do_sample:
        for name, value in sampling_parameters_given(options).items():
            # onnxruntime-genai accepts a temperature of 1, which restricts nothing.
            if (name, value) != ("temperature", 1):
                raise InputError(f"{name} is {value}, but do_sample is false")
    if settings.seed is None and "random_seed" in options.given_names:
        return replace(settings, seed=options.random_seed)
    return settings


class EngineEventBuffer:
    """Holds the events of one `Engine.run`. It comes from `Engine.create_event_buffer`."""

    engine: EngineState
    capacity: int
    events: list[EngineEvent]

    def __init__(self) -> None:
        raise TypeError("an EngineEventBuffer must come from Engine.create_event_buffer")

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, index: int) -> EngineEvent:
        return self.events[index]

    def __iter__(self) -> Iterator[EngineEvent]:
        return iter(self.events)


class Engine:
    """Steps the turns of many requests together. Its caller drives it, with `run`."""

    def __init__(self, model: Model) -> None:
        self._core = core_of(model)
        self._state = EngineState(self._core)

    def create_request(self, *, options: RequestOptions | None = None) -> Request:
        checked_type("options", options, RequestOptions | None, "a kvext.RequestOptions")
        most = self._core.defaults.max_length
        asked = options.max_session_tokens if options else 0
        limit = checked_int("max_session_tokens", asked, high=most) or most
        request = Request.__new__(Request)
        state = self._state
        request.conversation = _transact(state, lambda: Conversation(state, request, limit))
        return request

    def create_event_buffer(self, capacity: int) -> EngineEventBuffer:
        buffer = EngineEventBuffer.__new__(EngineEventBuffer)
        buffer.engine = self._state
        buffer.capacity = checked_int("capacity", capacity)
        buffer.events = []
        return buffer

    def run(self, buffer: EngineEventBuffer) -> EngineEventBuffer:
        """Fill the buffer with events that are waiting, or else with those of one more step.

        If it raises, it has taken no event, and the buffer is as it was.
        """
        checked_type("buffer", buffer, EngineEventBuffer, "a kvext.EngineEventBuffer")
        state = self._state
        if buffer.engine is not state:
            raise InputError("buffer was made by another engine")
        if buffer.capacity:
            _transact(state, state.step)
        # The events are handed over only now, because Ctrl-C can strike even after the step has
        # been committed. None of these lines makes a call, so only the unlocking can be cut short.
        taken: list[EngineEvent] = []
        try:
            with self._core.runtime.transactions.lock:
                taken = state.events[: buffer.capacity]
                state.events = state.events[buffer.capacity :]
        except BaseException:
            state.events = taken + state.events
            raise
        buffer.events = taken
        return buffer

    def has_pending_requests(self) -> bool:
        """Return whether a turn is running, or an event is waiting."""
        return _transact(self._state, self._state.has_work)

    def get_capabilities(self) -> EngineCapabilities:
        defaults = self._core.defaults
        n_tokens = self._core.runtime.chunk_size(defaults.chunk_size)
        return EngineCapabilities(self._state.scheduler.batch_size, n_tokens, defaults.max_length)

    def max_draft_tokens_per_proposal(self) -> int:
        return MOST_DRAFT_TOKENS

    def get_speculative_stats(self) -> dict[str, int]:
        """Return the counts of draft tokens since the engine was made."""
        return {
            "draft_tokens_proposed": self._state.n_proposed,
            "draft_tokens_accepted": self._state.n_accepted,
        }


def _transact(state: EngineState, work: Callable[[], T]) -> T:
    return state.core.runtime.transactions.run(work, owners=[state])
