"""Steps the scheduler on one thread, for requests that arrive on another."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvext.scheduling.logprobs import Scored
from kvext.scheduling.scheduler import Job, Scheduler
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal
from kvext.server.service import Work


class Progress(NamedTuple):
    """What is new in one reply."""

    reply: int  # its index in the request
    text: str
    scores: list[Scored]
    prompt_scores: list[Scored]  # all of them, each time
    n_tokens: int  # so far
    n_cached: int  # of its prompt's tokens
    stop_reason: str | None


class Ticket:
    """One request's place. `post` is called on the stepping thread, and must not wait."""

    def __init__(self, work: Work, post: Callable[[Progress | Refusal], object]) -> None:
        self.work, self.post, self.start = work, post, time.monotonic()


@dataclass
class _Entry:
    ticket: Ticket
    index: int
    n_cached: int | None = None  # known from its first token on


class Stepper:
    def __init__(self, scheduler: Scheduler, most_replies: int, metrics: Metrics) -> None:
        self._scheduler, self._most_replies, self._metrics = scheduler, most_replies, metrics
        # A signal's handler may put into this kind of queue.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._entries: dict[Job, _Entry] = {}
        self._lock = threading.Lock()
        self._places: dict[Ticket, int] = {}  # how many of its replies have yet to end
        self._deadline = math.inf

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            if self._deadline < math.inf:
                raise _shutting_down()
            if (n_held := sum(self._places.values())) + ticket.work.n_replies > self._most_replies:
                raise Refusal(
                    429,
                    f"{n_held} replies are running or waiting, and --max-queue is "
                    f"{self._most_replies}: try again later",
                    "rate_limit_exceeded",
                )
            self._places[ticket] = ticket.work.n_replies
            self._inbox.put(partial(self._start, ticket))

    def cancel(self, ticket: Ticket) -> None:
        """Its pages are freed before the next step."""
        self._inbox.put(partial(self._drop, ticket))

    def stop(self, grace: float) -> None:
        """Take no more, and end what has not finished within that many seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Until it is stopped."""
        while self._deadline == math.inf or (self._places and time.monotonic() < self._deadline):
            try:
                self._take_mail()
                if self._entries:
                    self._step()
            except Exception as error:
                logging.getLogger("kvext").exception("a step failed")
                self._refuse_all(Refusal.of(error))
        self._refuse_all(_shutting_down())

    def _take_mail(self) -> None:
        with contextlib.suppress(queue.Empty):
            # A signal that reaches another thread is handled only once this one wakes.
            self._inbox.get(block=not self._entries, timeout=0.5)()
            while True:
                self._inbox.get_nowait()()
        self._metrics.note_load(self._scheduler)

    def _start(self, ticket: Ticket) -> None:
        work = ticket.work
        for index in range(work.n_replies if ticket in self._places else 0):
            prompt, sample = divmod(index, work.n)
            job = work.terms.job_of_ids(work.prompts[prompt], sample)
            if work.scores_prompts:
                job.score_prompt_first()
            self._entries[job] = _Entry(ticket, index)
            self._scheduler.add(job)

    def _drop(self, ticket: Ticket) -> None:
        with self._lock:
            self._places.pop(ticket, None)
        jobs = [job for job, entry in self._entries.items() if entry.ticket is ticket]
        for job in jobs:
            del self._entries[job]
        self._scheduler.release(jobs)

    def _refuse_all(self, refusal: Refusal) -> None:
        with self._lock:
            tickets = list(self._places)
        for ticket in tickets:
            self._drop(ticket)
            ticket.post(refusal)

    def _step(self) -> None:
        moved = {job: self._entries[job] for job in self._scheduler.step()}
        self._scheduler.release(job for job in moved if job.has_ended)
        self._metrics.note_load(self._scheduler)
        for job, entry in moved.items():
            ticket = entry.ticket
            if entry.n_cached is None:
                n_prompt = len(ticket.work.prompts[entry.index // ticket.work.n])
                n_computed = n_prompt if ticket.work.scores_prompts else job.sequence.row.n_computed
                entry.n_cached = max(n_prompt - n_computed, 0) if n_computed else 0
                self._metrics.note_start(n_prompt, entry.n_cached, time.monotonic() - ticket.start)
            if job.has_ended:
                del self._entries[job]
                with self._lock:
                    if n_left := self._places.pop(ticket) - 1:
                        self._places[ticket] = n_left
                self._metrics.note_end(len(job.reply.tokens), time.monotonic() - ticket.start)
            if job.error:
                ticket.post(Refusal.of(job.error))
            elif job.has_ended or ticket.work.streams:
                ticket.post(_progress(job, entry))


def _progress(job: Job, entry: _Entry) -> Progress:
    text, scores, job.pieces, job.scores = "".join(job.pieces), job.scores, [], []
    counts = len(job.reply.tokens), entry.n_cached or 0
    return Progress(entry.index, text, scores, job.prompt_scores, *counts, job.stop_reason)


def _shutting_down() -> Refusal:
    return Refusal(503, "the server is shutting down")
