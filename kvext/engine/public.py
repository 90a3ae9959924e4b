"""The Engine's public classes: they validate, delegate and document."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from kvext.adapters import Adapters
from kvext.checks import checked_int, checked_row_of_ids, checked_type
from kvext.engine.events import EngineCapabilities, EngineEvent
from kvext.engine.sessions import Session, Sessions, TurnTerms, default_terms
from kvext.errors import InputError
from kvext.model import Model, core_of
from kvext.scheduling.prompts import OF_THE_WHOLE_BATCH
from kvext.search.speculation import MOST_DRAFT_TOKENS
from kvext.setups import grammar_for
from kvext.text.stop_strings import checked_stop

# The classes of this one module are parts of a whole, and read each other's fields.
# ruff: noqa: SLF001


class RequestOptions:
    def __init__(self) -> None:
        self._max_session_tokens = 0

    def set_max_session_tokens(self, count: int) -> None:
        """Over all turns, prompts included. 0 is the model's `max_length`."""
        self._max_session_tokens = checked_int("max_session_tokens", count)


class Request:
    """A conversation, from `Engine.create_request`. It keeps its K/V between turns."""

    _session: Session

    def __init__(self) -> None:
        raise TypeError("a Request must come from Engine.create_request")

    def begin_turn(self, tokens: Any, turn_options: "TurnOptions | None" = None) -> int:
        """Add those ids, and have the engine reply. Returns the turn's id: 1, 2 and so on."""
        ids = checked_row_of_ids("tokens", tokens, self._session.sessions.model.vocab_size)
        checked_type("turn_options", turn_options, TurnOptions | None, "a kvext.TurnOptions")
        if turn_options and turn_options._request() is not self:
            raise InputError("turn_options was made for another request")
        with self._exclusive() as session:
            terms = (
                turn_options._checked() if turn_options else default_terms(session.sessions.model)
            )
            return session.begin_turn(ids, terms)

    def cancel_turn(self, turn_id: int) -> bool:
        """Whether that turn was still running. Its tokens so far stay."""
        with self._exclusive() as session:
            return session.cancel_turn(checked_int("turn_id", turn_id))

    def rewind_to_start_of_turn(self, turn_id: int) -> None:
        """Drop that turn, its prompt included, and all later ones."""
        with self._exclusive() as session:
            session.rewind(checked_int("turn_id", turn_id))

    def set_draft_tokens(self, tokens: Any) -> None:
        """A guess at the running turn's next tokens, to verify in one pass. It changes no token."""
        ids = checked_row_of_ids("tokens", tokens, self._session.sessions.model.vocab_size)
        if len(ids) > MOST_DRAFT_TOKENS:
            raise InputError(f"tokens holds {len(ids)} ids, but the limit is {MOST_DRAFT_TOKENS}")
        with self._exclusive() as session:
            session.propose(ids)

    def close(self) -> None:
        """End any turn, with no event, and release the pages."""
        with self._exclusive() as session:
            session.close()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Session]:
        with self._session.sessions.model.runtime.exclusive():
            yield self._session


class TurnOptions:
    """They hold for each turn that is begun with them, as they then stand."""

    def __init__(self, request: Request) -> None:
        checked_type("request", request, Request, "a kvext.Request")
        self._request, self._model = weakref.ref(request), request._session.sessions.model
        self._terms = default_terms(self._model)

    def set_search_options(self, **options: Any) -> None:
        """Any of kvext's search options that suit one sequence."""
        for name in options.keys() & {*OF_THE_WHOLE_BATCH, "context_overflow", "keep_first"}:
            raise InputError(f"{name} cannot be set for one turn of an engine")
        new = self._model.updated(self._model.search_defaults, options)
        search = dict(self._terms.search) | {name: getattr(new, name) for name in options}
        self._terms = replace(self._terms, search=tuple(search.items()))

    def set_max_generated_tokens(self, count: int) -> None:
        """0 is no limit."""
        self._terms = replace(self._terms, max_generated=checked_int("max_generated_tokens", count))

    def set_min_generated_tokens(self, count: int) -> None:
        """No end-of-sequence before that many."""
        self._terms = replace(self._terms, min_generated=checked_int("min_generated_tokens", count))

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
        self._terms = replace(self._terms, seed=checked_int("seed", seed, high=2**64 - 1))

    def clear_seed(self) -> None:
        self._terms = replace(self._terms, seed=None)

    def set_stop_strings(self, strings: Iterable[str]) -> None:
        self._terms = replace(self._terms, stop=tuple(checked_stop(strings)))

    def set_guidance(self, type: str, data: str | dict[str, Any]) -> None:
        self._terms = replace(self._terms, grammar=grammar_for(self._model, type, data))

    def clear_guidance(self) -> None:
        self._terms = replace(self._terms, grammar=None)

    def set_active_adapter(self, adapters: Adapters | None, name: str | None) -> None:
        """The whole conversation runs with it, so a change computes the earlier turns again."""
        self._terms = replace(self._terms, adapter=self._model.adapter(adapters, name))

    def reset(self) -> None:
        self._terms = default_terms(self._model)

    def _checked(self) -> TurnTerms:
        """As in onnxruntime-genai, a limit on sampling must not be set where it does nothing."""
        search = dict(self._terms.search)
        if not search.get("do_sample", self._model.search_defaults.do_sample):
            for name in "temperature", "top_k", "top_p":
                if search.get(name, 0) not in (0, 1):
                    raise InputError(f"{name} is {search[name]}, but do_sample is false")
        return self._terms


class EngineEventBuffer:
    """The events of one `Engine.run`, from `Engine.create_event_buffer`."""

    _sessions: Sessions
    _capacity: int
    _events: list[EngineEvent]

    def __init__(self) -> None:
        raise TypeError("an EngineEventBuffer must come from Engine.create_event_buffer")

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, index: int) -> EngineEvent:
        return self._events[index]

    def __iter__(self) -> Iterator[EngineEvent]:
        return iter(self._events)


class Engine:
    """Steps the turns of many requests together. Its caller drives it, with `run`."""

    def __init__(self, model: Model) -> None:
        self._sessions = Sessions(core_of(model))
        self._runtime = core_of(model).runtime

    def create_request(self, *, options: RequestOptions | None = None) -> Request:
        checked_type("options", options, RequestOptions | None, "a kvext.RequestOptions")
        most = self._sessions.model.search_defaults.max_length
        limit = checked_int(
            "max_session_tokens", options._max_session_tokens if options else 0, high=most
        )
        request = Request.__new__(Request)
        with self._runtime.exclusive():
            request._session = Session(self._sessions, request, limit or most)
        return request

    def create_event_buffer(self, capacity: int) -> EngineEventBuffer:
        buffer = EngineEventBuffer.__new__(EngineEventBuffer)
        buffer._sessions, buffer._events = self._sessions, []
        buffer._capacity = checked_int("capacity", capacity)
        return buffer

    def run(self, buffer: EngineEventBuffer) -> EngineEventBuffer:
        """Fill the buffer with events that are waiting, or else with those of one more step."""
        checked_type("buffer", buffer, EngineEventBuffer, "a kvext.EngineEventBuffer")
        if (sessions := self._sessions) is not buffer._sessions:
            raise InputError("buffer was made by another engine")
        undo: list[Callable[[], None]] = []  # Ctrl-C leaves the engine as the last run left it
        with self._runtime.exclusive(lambda: undo[0]() if undo else None):
            undo.append(sessions.savepoint())
            buffer._events = []
            if buffer._capacity:
                sessions.step()
            while sessions.events and len(buffer) < buffer._capacity:
                buffer._events.append(sessions.events.popleft())
        return buffer

    def has_pending_requests(self) -> bool:
        """Whether a turn is running, or an event is waiting."""
        with self._runtime.exclusive():
            return self._sessions.has_work()

    def get_capabilities(self) -> EngineCapabilities:
        defaults = self._sessions.model.search_defaults
        n_tokens = self._runtime.chunk_size(defaults.chunk_size)
        return EngineCapabilities(
            self._sessions.scheduler.batch_size, n_tokens, defaults.max_length
        )

    def max_draft_tokens_per_proposal(self) -> int:
        return MOST_DRAFT_TOKENS

    def get_speculative_stats(self) -> dict[str, int]:
        """Counts since the engine was made."""
        return {
            "draft_tokens_proposed": self._sessions.n_proposed,
            "draft_tokens_accepted": self._sessions.n_accepted,
        }
