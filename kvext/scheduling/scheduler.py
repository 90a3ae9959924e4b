"""Continuous batching: jobs join and leave at each step."""

from collections.abc import Callable, Iterable

from kvext.cache.row import Row
from kvext.errors import CacheFullError, InputError
from kvext.runtime.runtime import Pace, Runtime
from kvext.scheduling.logprobs import Scored, scored
from kvext.search.outputs import Outputs
from kvext.search.request import Request, allowed_by_grammars, chosen_for
from kvext.text.reply import Reply

_MOST_SCORED = 128  # prompt tokens in a step; each takes a row of logits


class Job:
    """A request of one beam, until its reply ends."""

    def __init__(self, request: Request, reply: Reply, n_logprobs: int | None = None) -> None:
        self.request, self.reply, self.n_logprobs = request, reply, n_logprobs
        self.sequence = request.lane.sequences[0]
        self.pieces: list[str] = []
        self.scores: list[Scored] = []  # of the reply's tokens, and of a stop id behind them
        self.prompt_scores: list[Scored] = []  # from its second token on
        self.unscored: list[int] = []  # the end of a prompt that is to be scored first
        self.error: Exception | None = None

    def score_prompt_first(self) -> None:
        """The sequence then takes its prompt a stretch at a time, as those are scored."""
        if len(self.sequence) > 1:
            self.unscored = self.sequence.tokens.tolist()
            self.sequence.truncate(0)

    @property
    def stop_reason(self) -> str | None:
        return self.reply.stop_reason or self.sequence.stop_reason

    @property
    def has_ended(self) -> bool:
        return bool(self.error or (self.stop_reason and not self.unscored))


class Scheduler:
    """The oldest jobs run, up to `batch_size` of them. When the pool is full, the newest is paused
    and gives up its pages. If the oldest does not fit alone, it fails."""

    def __init__(
        self,
        runtime: Runtime,
        batch_size: int,
        chunk_size: int,
    ) -> None:
        self.runtime, self.batch_size = runtime, batch_size
        self._pace = Pace(chunk_size)
        self._outputs = Outputs(runtime, self._pace)
        self._width = batch_size  # how many may run now
        self._jobs: dict[Job, None] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job: object) -> bool:
        return job in self._jobs

    @property
    def has_room(self) -> bool:
        """Whether a job that is added now would run in the next step."""
        return len(self._jobs) < self._width

    @property
    def n_running(self) -> int:
        return min(len(self._jobs), self._width)

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def cancel(self, job: Job) -> None:
        """Its pages stay with its sequence."""
        if job in self._jobs:
            del self._jobs[job]
            self._width = min(self._width + 1, self.batch_size)

    def release(self, jobs: Iterable[Job]) -> None:
        """Cancel them, and free their pages and logits."""
        rows = []
        for job in jobs:
            self.cancel(job)
            rows += job.sequence.held_rows()
            job.sequence.logits = job.sequence.ahead = None
        if rows:
            self.runtime.discard(rows)

    def step(self, make_room: Callable[[], bool] = lambda: False) -> list[Job]:
        """One forward pass. Returns the jobs that have a new token or have ended, oldest first.

        In a full pool, `make_room` is asked first, and says whether it has freed any pages.
        """
        with self.runtime.exclusive():
            running = list(self._jobs)[: self._width]
            moved = [job for job in running if job.has_ended] or self._run(running, make_room)
            for job in moved:
                if job.has_ended:
                    job.pieces.append(job.reply.rest())
                    self.cancel(job)
        return moved

    def _run(self, running: list[Job], make_room: Callable[[], bool]) -> list[Job]:
        # Rows that are decoding come first, and prompts fill what is left of the step.
        due = [job for job in running if not job.unscored]
        ordered = sorted(due, key=lambda job: _order(job.sequence.row))
        try:
            self._score_prompts([job for job in running if job.unscored])
            self._outputs.compute(
                {job.sequence: job.request.speculator for job in ordered}, once=True
            )
        except CacheFullError as error:
            return (
                [] if make_room() or self._evict_waiting() else self._pause_newest(running, error)
            )
        logits = {j.sequence: known for j in due if (known := j.sequence.logits) is not None}
        ready = [job for job in due if job.sequence in logits]
        allowed, failed = allowed_by_grammars(job.request for job in ready)
        chosen = chosen_for((j.request for j in ready if j.request not in failed), logits, allowed)
        noted = {}
        for job in ready:
            choices = failed.get(job.request) or chosen[job.request]
            if isinstance(choices, InputError):
                job.error = choices
                continue
            if job.request.lane.advance(choices):
                job.pieces.append(job.reply.add(choices[0].token))
            if job.n_logprobs is not None:
                noted[job] = logits[job.sequence], choices[0].token, job.n_logprobs
        if noted:
            for job, score in zip(noted, scored(*zip(*noted.values(), strict=True)), strict=True):
                job.scores.append(score)
        return ready

    def _score_prompts(self, jobs: list[Job]) -> None:
        """As in `Generator.score`, each token is scored in the regime of the tokens before it."""
        counts: dict[Job, int] = {}
        regime_of = self.runtime.architecture.rope.regime_of
        for job in jobs:
            job.sequence.truncate(start := len(job.prompt_scores))  # a full pool may have left more
            most = min(len(job.unscored) - 1, _MOST_SCORED - sum(counts.values()))
            if count := sum(regime_of(start + 1 + i) == regime_of(start + 1) for i in range(most)):
                job.sequence.extend(job.unscored[:count])
                counts[job] = count
        if not counts:
            return
        found = self.runtime.logits({j.sequence.row: n for j, n in counts.items()}, self._pace)
        for job, count in counts.items():
            job.unscored, n_best = job.unscored[count:], [job.n_logprobs or 0] * count
            tokens = [*job.sequence.tokens[len(job.sequence) - count + 1 :], job.unscored[0]]
            job.prompt_scores += scored(found[job.sequence.row], tokens, n_best)
            if len(job.unscored) == 1:
                job.sequence.extend([job.unscored.pop()])

    def _evict_waiting(self) -> bool:
        """A job that waits for its place may hold the pages of its earlier turns."""
        for job in reversed(list(self._jobs)[self._width :]):
            if job.sequence.row.n_cached:
                job.sequence.ahead = None
                self.runtime.rows.uncache(job.sequence.row, 0)
                return True
        return False

    def _pause_newest(self, running: list[Job], error: CacheFullError) -> list[Job]:
        newest = running[-1]
        newest.sequence.ahead = None
        self.runtime.rows.uncache(newest.sequence.row, 0)
        if len(running) > 1:
            self._width = len(running) - 1
            return []
        newest.error = CacheFullError(f"with no other prompt running, {error}")
        return [newest]


def _order(row: Row) -> tuple[bool, str]:
    """Decoding rows of one adapter are neighbours, so that its weights are read once."""
    is_prompt = len(row.tokens) > row.n_cached + 1
    return is_prompt, row.adapter.fingerprint if row.adapter and not is_prompt else ""
