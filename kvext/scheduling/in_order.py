"""The one loop behind `generate_many`, batch files and Ray: prompts in, outcomes out in order."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kvext.errors import InputError
from kvext.scheduling.prompts import Terms
from kvext.scheduling.scheduler import Job, Scheduler

_BACKLOG = 16  # results that may wait behind a slow one, for each row of the batch


@dataclass(frozen=True)
class Result:
    tokens: list[int]  # the new ones
    text: str | None  # None if the model has no tokenizer
    stop_reason: str  # "eos", "length" or "stop"
    logprobs: list[float] | None = None  # of each new token, from the raw logits
    top_logprobs: list[dict[int, float]] | None = None  # of the best ids in its place, best first

    def as_fields(self) -> dict[str, Any]:
        """What a line of a file or a row of a dataset gains."""
        return {"tokens": self.tokens, "text": self.text, "stop_reason": self.stop_reason}


Outcome = Result | Exception


def clear_of(fields: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """A record's own fields, with a prefix on any name that a result's would clash with."""
    renamed: dict[str, Any] = {}
    for name, value in fields.items():
        if name in ours:
            while name in ours or name in fields or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def outcomes_in_order(
    terms: Terms,
    prompts: Iterable[tuple[int, Any]],
    on_step: Callable[[int], None] = lambda n_moved: None,
    stops_at_error: bool = False,
) -> Generator[Outcome, None, None]:
    """Each prompt comes with its index. A bad one, or an exception that stands for one, gives its
    error in its place. An error that reading the prompts raises is raised in its turn."""
    options, runtime = terms.setup.options, terms.setup.runtime
    scheduler = Scheduler(runtime, options.batch_size, options.chunk_size)
    failures: list[Exception] = []
    entries = _entries(terms, prompts, failures, stops_at_error)
    due: deque[Job | Exception] = deque()
    try:
        while True:
            while scheduler.has_room and len(due) < _BACKLOG * options.batch_size:
                if (entry := next(entries, None)) is None:
                    break
                due.append(entry)
                if isinstance(entry, Job):
                    scheduler.add(entry)
            if not due:
                break
            if len(scheduler):
                moved = scheduler.step()
                scheduler.release([job for job in moved if job not in scheduler])
                on_step(len(moved))
            while due and due[0] not in scheduler:
                yield _outcome(terms, due.popleft())
    finally:
        scheduler.release(entry for entry in due if isinstance(entry, Job))
    if failures:
        raise failures[0]


def _entries(
    terms: Terms,
    prompts: Iterable[tuple[int, Any]],
    failures: list[Exception],
    stops_at_error: bool,
) -> Iterator[Job | Exception]:
    try:
        for index, prompt in prompts:
            entry: Job | Exception
            try:
                entry = prompt if isinstance(prompt, InputError) else terms.job(prompt, index)
            except (InputError, TypeError) as error:
                entry = type(error)(*error.args)  # without its frames, which would hold the model
            yield entry
            if stops_at_error and isinstance(entry, Exception):
                return
    except Exception as error:
        failures.append(error)


def _outcome(terms: Terms, job: Job | Exception) -> Outcome:
    if isinstance(job, Exception):
        return job
    if job.error:
        return job.error
    text = "".join(job.pieces) if terms.model.codec_if_any() else None
    scores = job.scores[: len(job.reply.tokens)]
    columns = [score.logprob for score in scores], [score.best for score in scores]
    logprobs = () if job.n_logprobs is None else columns
    return Result(job.reply.tokens, text, job.stop_reason or "", *logprobs)
