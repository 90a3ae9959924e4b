"""Steps and appends for any number of generators at once. A generator's own call has one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from kvext.cache.allocation import make_room
from kvext.errors import InputError, TerminatedError
from kvext.runtime.runtime import Chunking
from kvext.search import outputs
from kvext.search.search import Extension, Search
from kvext.search.step import step as step_jobs

T = TypeVar("T")


def step(searches: Sequence[Search]) -> None:
    """Give each row of each search its next token, in one pass."""
    live = dict(zip(searches, _each(searches, Search.begin_step), strict=True))
    jobs = []
    given = {}
    for search, own in live.items():
        jobs += own
        if search.given_logits is not None:
            given.update(search.given_rows())
    outcomes = step_jobs(searches[0].core.runtime, jobs, _chunking(searches), given)
    grown = {outcome.job for outcome in outcomes if outcome.token is not None}
    _each(searches, lambda search: search.end_step(live[search], grown))


def append(searches: Sequence[Search], extend: Callable[[Search], list[Extension]]) -> None:
    """Have `extend` add tokens to each search, and then run the model on all of them together."""
    runtime = searches[0].core.runtime
    by_search = _each(searches, extend)
    extensions = [extension for own in by_search for extension in own]
    # Other beams, and the original of a slid sequence, give up their pages only once it is
    # known that the append then fits.
    replaced = [
        other.row
        for job, sequence, _ in extensions
        for other in job.live_sequences()
        if other is not sequence
    ]
    if replaced:
        make_room(runtime.rows, [each.sequence.row for each in extensions], replaced)
    n_appended = {
        sequence: sequence.n_real - sequence.n_real_before(len(sequence) - n_tokens)
        for _, sequence, n_tokens in extensions
        if sequence.n_real
    }
    states = outputs.prefill(runtime, n_appended, _chunking(searches))
    runtime.wait()  # so that an error on the device is raised by this call
    for search, own in zip(searches, by_search, strict=True):
        search.end_append(own, states)


def _chunking(searches: Sequence[Search]) -> Chunking:
    """Keep each pass within every search's chunk size, and let any of them cancel the call."""
    sizes = [search.options.chunk_size for search in searches]
    size = min(filter(None, sizes), default=0)  # 0 sets no limit
    return Chunking(size, partial(_each, searches, lambda search: search.termination.check()))


def _each(searches: Sequence[Search], work: Callable[[Search], T]) -> list[T]:
    """Return `work`'s result for each search. If one of several refuses, say which it is."""
    results = []
    try:
        for search in searches:
            results.append(work(search))
    except (InputError, TerminatedError) as error:
        if len(searches) > 1:
            error.args = (f"generators[{len(results)}]: {error}",)
        raise
    return results
