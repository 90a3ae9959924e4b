"""Continuous batching: jobs join and leave at each step."""

import itertools
from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from kvext.checks import ceil_div
from kvext.errors import CacheFullError
from kvext.record import Record
from kvext.runtime.runtime import Chunking, Runtime
from kvext.search.job import Job
from kvext.search.sequence import Sequence
from kvext.search.step import Outcome, step

# While others are decoding, a streaming scheduler gives prompts this fraction of a chunk, but
# no fewer than that many tokens.
_STREAMING_DIVISOR = 4
_SHORTEST_CHUNK = 32
# A waiting job goes past a paused one only if it needs at most this fraction of the spare pages.
# It may have to give them up when that one resumes, so it must have little to lose.
_SPARE_DIVISOR = 4


class Scheduler(Record):
    """Decides which jobs run in each step, and which give up their pages when the pool is full.

    Up to `batch_size` jobs run. Each request's first job has a place before any request's second,
    and otherwise the oldest goes first.

    A job that does not fit in the pool beside those ahead of it is paused until one of them
    leaves. New jobs that fit, and short ones that were waiting, run meanwhile. They cannot starve
    it, because it takes their pages when it resumes.
    """

    growing = ("_requests",)

    def __init__(self, runtime: Runtime, batch_size: int, chunk_size: int, streams: bool) -> None:
        """With `streams`, keep the steps short while tokens flow, since callers await each one."""
        self.runtime = runtime
        self.batch_size = batch_size
        self._chunk_size = runtime.chunk_size(chunk_size)
        self._streams = streams
        self._requests: list[tuple[Job, object]] = []  # each job and its request, oldest first
        self._queue: list[Job] | None = []  # the jobs in the order of their claim to a place
        self._paused: frozenset[Job] = frozenset()  # never the first of the queue
        self._passed_over: Job | None = None  # the oldest prompt, if it fell short of its share
        # Every sequence that it has run and that is still alive, least recently used first.
        self._resident: WeakKeyDictionary[Sequence, None] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def has_room(self) -> bool:
        """Whether there are fewer jobs, running or not, than places."""
        return len(self) < self.batch_size

    def running(self) -> list[Job]:
        """Return the jobs that have a place in the next step."""
        unpaused = itertools.filterfalse(self._paused.__contains__, self._ordered())
        return list(itertools.islice(unpaused, self.batch_size))

    def add(self, jobs: Iterable[Job]) -> None:
        """Add the jobs of one request."""
        request = object()
        self._queue = None
        for job in jobs:
            self._requests.append((job, request))
            self._resident.pop(job.sequence, None)
            self._resident[job.sequence] = None

    def remove(self, jobs: Iterable[Job]) -> None:
        """Stop running those jobs. They keep their pages, unless the pool needs them."""
        leaving = set(jobs)
        if not leaving:
            return
        if self._passed_over in leaving:
            self._passed_over = None  # It would keep the job's pages alive.
        if self._paused:
            ahead = itertools.takewhile(lambda job: job not in leaving, self._ordered())
            self._paused = self._paused.intersection(ahead)
        self._queue = None
        self._requests = [entry for entry in self._requests if entry[0] not in leaving]

    def release(self, jobs: list[Job]) -> None:
        """Remove those jobs, and free their pages and logits now."""
        if not jobs:
            return
        self.remove(jobs)
        self.runtime.discard(row for job in jobs for row in job.rows())
        for job in jobs:
            job.sequence.logits = None
            job.sequence.draft = None

    def step(self) -> list[Outcome]:
        """Run one forward pass, and remove the jobs that have ended.

        Return an outcome for each job that has a new token or has ended, in the queue's order.
        """
        return self.runtime.transactions.run(self._step)

    def _step(self) -> list[Outcome]:
        running = self.running()
        outcomes = [Outcome(job, None, has_ended=True) for job in running if job.has_ended]
        if not outcomes:
            outcomes = self._run(running)
        ended = [job for job, _, has_ended in outcomes if has_ended]
        for job in ended:
            if job.reply:
                job.reply.finish()
        self.remove(ended)
        return outcomes

    def _run(self, running: list[Job]) -> list[Outcome]:
        """Take a step. While the pool is too full for it, free pages and try again."""
        refused = None
        while running:
            try:
                outcomes = self._run_in_order(running)
            except CacheFullError as error:
                cause = str(error)
            else:
                if refused:
                    self._pause_from(refused, running)
                return outcomes
            if self._evict(running):
                continue
            refused = running.pop()
            refused.pause()
            if not running:
                refused.error = CacheFullError(f"with no other prompt running, {cause}")
                return [Outcome(refused, None, has_ended=True)]
        return []

    def _pause_from(self, refused: Job, running: list[Job]) -> None:
        """Pause the job that did not fit beside `running`, and each later one that is not short."""
        n_spare = self.runtime.rows.pool.n_available - sum(map(self._n_pages_missing, running))
        queue = self._ordered()
        later = queue[queue.index(refused) + 1 :]
        # A paused job that has generated tokens stays paused, even if it fits for now. In a pool
        # that keeps filling up, it would compute its K/V again only to lose it a few steps later.
        not_started = [job for job in later if job.n_reused is None]
        paused = {refused, *self._paused.difference(not_started)}
        for job in later:
            n_pages = self._n_pages_missing(job) + self.runtime.rows.geometry.snapshot_pages
            if job in paused or n_pages > ceil_div(n_spare, _SPARE_DIVISOR):
                paused.add(job)
            else:
                n_spare -= n_pages
        self._paused = frozenset(paused)

    def _n_pages_missing(self, job: Job) -> int:
        """Return how many more pages the job's tokens need, if it finds none to share."""
        return self.runtime.rows.geometry.n_missing(job.sequence.row)

    def _run_in_order(self, running: list[Job]) -> list[Outcome]:
        """Put the jobs that are decoding first, and fill the rest of the step with prompts."""
        n_missing = {job: _n_missing(job) for job in running}
        decoding = [job for job in running if n_missing[job] <= 1]
        # Jobs with the same adapter become neighbours, so that its weights are read once.
        decoding.sort(key=_adapter_key)
        prompts = [job for job in running if n_missing[job] > 1]
        size = self._chunk_size
        if self._streams and decoding and prompts:
            size = min(size, len(decoding) + max(size // _STREAMING_DIVISOR, _SHORTEST_CHUNK))
        # Short prompts go first, so that they need not wait for a long one. But if the oldest gets
        # under half of the prompts' tokens, it goes first in the next step, so it cannot starve.
        by_length = sorted(prompts, key=lambda job: (job is not self._passed_over, n_missing[job]))
        outcomes = step(self.runtime, decoding + by_length, Chunking(size, stops_after_one=True))
        self._passed_over = None
        if prompts:
            oldest = prompts[0]
            fair_share = max((size - len(decoding)) // 2, 1)
            if n_missing[oldest] - _n_missing(oldest) < fair_share:
                self._passed_over = oldest
        by_job = {outcome.job: outcome for outcome in outcomes}
        return [by_job[job] for job in running if job in by_job]

    def _evict(self, running: list[Job]) -> bool:
        """Free the pages of one sequence that is not running. Return whether there was one.

        Those that have no job go first, such as an engine's requests between turns. Then come the
        jobs that wait for a place, from the back of the queue.
        """
        queue = self._ordered()
        queued = {job.sequence for job in queue}
        for sequence in self._resident:
            if sequence not in queued and sequence.row.n_cached:
                sequence.pause()
                return True
        for job in reversed(queue[queue.index(running[-1]) + 1 :]):
            if any(row.n_cached for row in job.rows()):
                job.pause()
                return True
        return False

    def _ordered(self) -> list[Job]:
        if self._queue is None:
            n_earlier: Counter[object] = Counter()
            ranks = {}
            for job, request in self._requests:
                ranks[job] = n_earlier[request]
                n_earlier[request] += 1
            self._queue = sorted(ranks, key=ranks.__getitem__)
        return self._queue


def _n_missing(job: Job) -> int:
    """Return how many of the job's tokens have no K/V yet."""
    return job.sequence.n_real - job.sequence.row.n_cached


def _adapter_key(job: Job) -> str:
    return job.options.adapter.fingerprint if job.options.adapter else ""
