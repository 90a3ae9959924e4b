"""Steps a scheduler on one thread, for requests that arrive on others."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, Self

from kvext.core import ModelCore
from kvext.errors import TerminatedError
from kvext.options import Options
from kvext.scheduling.prompts import check_prompt, new_job
from kvext.scheduling.scheduler import Scheduler
from kvext.search.job import Job
from kvext.search.scoring import Logprobs
from kvext.text.chat import ChatPrompt
from kvext.text.reply_scanner import Part


@dataclass(frozen=True, eq=False)
class Submission:
    """Holds a request once it has been checked and encoded. Each prompt gets `n` replies."""

    options: Options
    prompts: list[list[int]]
    n: int
    streams: bool
    scores_prompts: bool = False
    chat: ChatPrompt | None = None  # if its one prompt is a conversation

    @classmethod
    def of_chat(cls, chat: ChatPrompt, options: Options, n: int, streams: bool) -> Self:
        return cls(options, [chat.tokens], n, streams, chat=chat)

    def __post_init__(self) -> None:
        for prompt in self.prompts:
            check_prompt(self.options, prompt)

    @property
    def n_replies(self) -> int:
        return len(self.prompts) * self.n


class Progress(NamedTuple):
    """Holds what is new in one reply."""

    reply: int  # its index in the request
    parts: list[Part]
    scores: list[Logprobs]
    prompt_scores: list[Logprobs]  # all of the prompt's, not only the new ones
    tokens: list[int]
    n_tokens: int  # how many it has generated so far
    n_reasoning_tokens: int  # how many of those were reasoning
    n_cached: int  # how many of its prompt's tokens were found in the cache
    stop_reason: str | None
    stop_string: str | None


Post = Callable[[Progress | Exception], object]


def poster_to(events: asyncio.Queue[Progress | Exception]) -> Post:
    """Return a function with which any thread can post to a queue of the running event loop."""
    loop = asyncio.get_running_loop()

    def post(event: Progress | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
            loop.call_soon_threadsafe(events.put_nowait, event)

    return post


class Observer(Protocol):
    """Is told what a stepper does. Times are seconds since the request was submitted."""

    def note_load(self, scheduler: Scheduler) -> None: ...
    def note_start(self, n_prompt: int, n_cached: int, seconds: float) -> None: ...
    def note_end(self, n_tokens: int, seconds: float) -> None: ...


@dataclass
class _Listener:
    """Holds where a request's progress goes, and which of its replies have yet to end."""

    post: Post
    n_unfinished: int
    start_time: float = field(default_factory=time.monotonic)
    # For each reply that has had a first token: how many of its tokens have been posted.
    n_posted: dict[int, int] = field(default_factory=dict)


class Stepper:
    """Runs a scheduler on the thread that calls `advance`. Others may submit and cancel."""

    def __init__(self, core: ModelCore, options: Options, observer: Observer | None = None) -> None:
        self._core = core
        self._observer = observer
        self._scheduler = Scheduler(
            core.runtime, options.batch_size, options.chunk_size, streams=True
        )
        # This kind of queue may be used from a signal's handler, and from a finaliser.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._replies: dict[Job, tuple[Submission, int]] = {}  # each one's request, and its index
        self._lock = threading.Lock()  # for `_listeners`
        self._listeners: dict[Submission, _Listener] = {}
        self._note_load()

    @property
    def is_idle(self) -> bool:
        return not self._listeners

    def submit(self, submission: Submission, post: Post) -> None:
        """Queue a request. `post` is called on the stepping thread, and must not wait."""
        with self._lock:
            self._listeners[submission] = _Listener(post, submission.n_replies)
            self._inbox.put(partial(self._start, submission))

    def cancel(self, submission: Submission) -> None:
        """Have the request's pages freed before the next step.

        If it has not ended by then, a TerminatedError is posted once they are.
        """
        self._inbox.put(partial(self._fail, submission, TerminatedError("it was cancelled")))

    def wake(self) -> None:
        """Make a call of `advance` that is waiting for a request return."""
        self._inbox.put(lambda: None)

    def advance(self, timeout: float) -> None:
        """Start the new requests, drop the cancelled ones, and take a step.

        With nothing to run, first wait up to that many seconds for a request.
        """
        with contextlib.suppress(queue.Empty):
            self._inbox.get(block=not self._replies, timeout=timeout)()
            while True:
                self._inbox.get_nowait()()
        self._note_load()
        if self._replies:
            jobs = [outcome.job for outcome in self._scheduler.step()]
            self._scheduler.release([job for job in jobs if job.has_ended])
            self._note_load()
            for job in jobs:
                self._report(job)

    def fail_all(self, error: Exception) -> None:
        """End every request with that error. Only the stepping thread may call this."""
        with self._lock:
            submissions = list(self._listeners)
        for submission in submissions:
            self._fail(submission, error)

    def _note_load(self) -> None:
        if self._observer:
            self._observer.note_load(self._scheduler)

    def _start(self, submission: Submission) -> None:
        if submission not in self._listeners:
            return
        jobs = []
        for index in range(submission.n_replies):
            prompt, sample = divmod(index, submission.n)
            job = new_job(
                self._core,
                submission.options,
                submission.prompts[prompt],
                sample,
                submission.chat,
                submission.scores_prompts,
                submission.chat.images if submission.chat else (),
            )
            self._replies[job] = submission, index
            jobs.append(job)
        self._scheduler.add(jobs)

    def _fail(self, submission: Submission, error: Exception) -> None:
        with self._lock:
            listener = self._listeners.pop(submission, None)
        jobs = [job for job, (owner, _) in self._replies.items() if owner is submission]
        for job in jobs:
            del self._replies[job]
        self._scheduler.release(jobs)
        if listener:
            listener.post(error)

    def _report(self, job: Job) -> None:
        """Tell the observer and the request's listener what the last step did for a reply."""
        assert job.reply
        submission, index = self._replies[job]
        listener = self._listeners[submission]
        seconds = time.monotonic() - listener.start_time
        n_cached = job.n_reused or 0
        tokens = job.reply.tokens
        if index not in listener.n_posted:
            listener.n_posted[index] = 0
            if self._observer:
                n_prompt = len(submission.prompts[index // submission.n])
                self._observer.note_start(n_prompt, n_cached, seconds)
        if job.has_ended:
            del self._replies[job]
            with self._lock:
                listener.n_unfinished -= 1
                if not listener.n_unfinished:
                    del self._listeners[submission]
            if self._observer:
                self._observer.note_end(len(tokens), seconds)
        if job.error:
            listener.post(job.error)
        elif job.has_ended or submission.streams:
            progress = Progress(
                index,
                job.reply.take_parts(),
                job.logprobs,
                job.prompt_scoring.found if job.prompt_scoring else [],
                tokens[listener.n_posted[index] :],
                len(tokens),
                job.reply.n_reasoning_tokens,
                n_cached,
                job.stop_reason,
                job.reply.stops.string,
            )
            job.logprobs = []
            listener.n_posted[index] = len(tokens)
            listener.post(progress)
