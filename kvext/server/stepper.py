"""Steps the scheduler on one thread, for requests that arrive on another."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvext.scheduling.prompts import new_job
from kvext.scheduling.scheduler import Scheduler
from kvext.search.job import Job
from kvext.search.scoring import Logprobs
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal
from kvext.server.service import Service, Submission


class Progress(NamedTuple):
    """Holds what is new in one reply."""

    reply: int  # its index in the request
    text: str
    scores: list[Logprobs]
    prompt_scores: list[Logprobs]  # all of the prompt's, not only the new ones
    n_tokens: int  # how many it has generated so far
    n_cached: int  # how many of its prompt's tokens were found in the cache
    stop_reason: str | None


@dataclass
class _Listener:
    """Holds where a request's progress goes, and which of its replies have yet to end."""

    post: Callable[[Progress | Refusal], object]
    n_unfinished: int
    start_time: float = field(default_factory=time.monotonic)
    started: set[int] = field(default_factory=set)  # the replies that have had a first token


class Stepper:
    """Runs the scheduler on the calling thread. Other threads may submit, cancel and stop."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        options = service.models[service.name(None)]
        runtime = service.core.runtime
        self._service = service
        self._metrics = metrics
        self._scheduler = Scheduler(runtime, options.batch_size, options.chunk_size, streams=True)
        # This kind of queue may be used from a signal's handler.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._replies: dict[Job, tuple[Submission, int]] = {}  # each one's request, and its index
        self._lock = threading.Lock()  # for `_listeners`
        self._listeners: dict[Submission, _Listener] = {}
        self._deadline = math.inf
        metrics.note_load(self._scheduler)

    def submit(self, submission: Submission, post: Callable[[Progress | Refusal], object]) -> None:
        """Queue a request. `post` is called on the stepping thread, and must not wait."""
        most = self._service.most_replies
        with self._lock:
            if self._deadline < math.inf:
                raise _shutting_down()
            n_held = sum(listener.n_unfinished for listener in self._listeners.values())
            if n_held + submission.n_replies > most:
                message = f"{n_held} replies are running or waiting, and --max-queue is {most}"
                raise Refusal(429, f"{message}: try again later", "rate_limit_exceeded")
            self._listeners[submission] = _Listener(post, submission.n_replies)
            self._inbox.put(partial(self._start, submission))

    def cancel(self, submission: Submission) -> None:
        """Have the request's pages freed before the next step."""
        self._inbox.put(partial(self._drop, submission))

    def stop(self, grace: float) -> None:
        """Take no more requests, and end those that have not finished within that many seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Take steps until `stop` has been called."""
        while self._deadline == math.inf or (self._listeners and time.monotonic() < self._deadline):
            try:
                self._empty_inbox()
                if self._replies:
                    self._step()
            except Exception as error:
                logging.getLogger("kvext").exception("a step failed")
                self._refuse_all(Refusal.of(error))
        self._refuse_all(_shutting_down())

    def _empty_inbox(self) -> None:
        with contextlib.suppress(queue.Empty):
            # A signal that reaches another thread is handled only once this one wakes.
            self._inbox.get(block=not self._replies, timeout=0.5)()
            while True:
                self._inbox.get_nowait()()
        self._metrics.note_load(self._scheduler)

    def _start(self, submission: Submission) -> None:
        if submission not in self._listeners:
            return
        jobs = []
        for index in range(submission.n_replies):
            prompt, sample = divmod(index, submission.n)
            job = new_job(
                self._service.core,
                submission.options,
                submission.prompts[prompt],
                sample,
                submission.visible_special_tokens,
                submission.scores_prompts,
            )
            self._replies[job] = submission, index
            jobs.append(job)
        self._scheduler.add(jobs)

    def _drop(self, submission: Submission) -> None:
        with self._lock:
            self._listeners.pop(submission, None)
        jobs = [job for job, (owner, _) in self._replies.items() if owner is submission]
        for job in jobs:
            del self._replies[job]
        self._scheduler.release(jobs)

    def _refuse_all(self, refusal: Refusal) -> None:
        with self._lock:
            listeners = dict(self._listeners)
        for submission, listener in listeners.items():
            self._drop(submission)
            listener.post(refusal)

    def _step(self) -> None:
        jobs = [outcome.job for outcome in self._scheduler.step()]
        self._scheduler.release([job for job in jobs if job.has_ended])
        self._metrics.note_load(self._scheduler)
        for job in jobs:
            self._report(job)

    def _report(self, job: Job) -> None:
        """Tell the metrics and the request's listener what the last step did for a reply."""
        assert job.reply
        submission, index = self._replies[job]
        listener = self._listeners[submission]
        seconds = time.monotonic() - listener.start_time
        n_cached = job.n_reused or 0
        if index not in listener.started:
            listener.started.add(index)
            n_prompt = len(submission.prompts[index // submission.n])
            self._metrics.note_start(n_prompt, n_cached, seconds)
        if job.has_ended:
            del self._replies[job]
            with self._lock:
                listener.n_unfinished -= 1
                if not listener.n_unfinished:
                    del self._listeners[submission]
            self._metrics.note_end(len(job.reply.tokens), seconds)
        if job.error:
            listener.post(Refusal.of(job.error))
        elif job.has_ended or submission.streams:
            progress = Progress(
                index,
                job.reply.take_text(),
                job.logprobs,
                job.prompt_scoring.found if job.prompt_scoring else [],
                len(job.reply.tokens),
                n_cached,
                job.stop_reason,
            )
            job.logprobs = []
            listener.post(progress)


def _shutting_down() -> Refusal:
    return Refusal(503, "the server is shutting down")
