"""Continuous batching: jobs join and leave at each step."""

from collections.abc import Callable

import torch

from kvext.cache.row import Row
from kvext.errors import CacheFullError, InputError
from kvext.ops.uploads import uploaded
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Pace, Runtime
from kvext.search.outputs import Outputs
from kvext.search.request import Request, allowed_by_grammars, chosen_for
from kvext.text.reply import Reply


class Job:
    """A request of one beam, until its reply ends."""

    def __init__(self, request: Request, reply: Reply, n_logprobs: int | None = None) -> None:
        self.request, self.reply, self.n_logprobs = request, reply, n_logprobs
        self.sequence = request.lane.sequences[0]
        self.pieces: list[str] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.error: Exception | None = None

    @property
    def stop_reason(self) -> str | None:
        return self.reply.stop_reason or self.sequence.stop_reason

    @property
    def has_ended(self) -> bool:
        return bool(self.error or self.stop_reason)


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
        self._outputs = Outputs(runtime, Pace(chunk_size))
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

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def cancel(self, job: Job) -> None:
        """Its pages stay with its sequence."""
        if job in self._jobs:
            del self._jobs[job]
            self._width = min(self._width + 1, self.batch_size)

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
        ordered = sorted(running, key=lambda job: _order(job.sequence.row))
        try:
            self._outputs.compute(
                {job.sequence: job.request.speculator for job in ordered}, once=True
            )
        except CacheFullError as error:
            return (
                [] if make_room() or self._evict_waiting() else self._pause_newest(running, error)
            )
        logits = {j.sequence: known for j in running if (known := j.sequence.logits) is not None}
        ready = [job for job in running if job.sequence in logits]
        allowed, failed = allowed_by_grammars(job.request for job in ready)
        chosen = chosen_for((j.request for j in ready if j.request not in failed), logits, allowed)
        grown = []
        for job in ready:
            choices = failed.get(job.request) or chosen[job.request]
            if isinstance(choices, InputError):
                job.error = choices
            elif job.request.lane.advance(choices):
                job.pieces.append(job.reply.add(choices[0].token))
                grown.append(job)
        _note_logprobs({j: logits[j.sequence] for j in grown if j.n_logprobs is not None})
        return ready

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


def _note_logprobs(logits: dict[Job, RowLogits]) -> None:
    """Of each job's newest token, and of the best ids in its place."""
    if not logits:
        return
    table = torch.stack([torch.as_tensor(row.stored) for row in logits.values()]).log_softmax(1)
    tokens = torch.tensor([[job.reply.tokens[-1]] for job in logits], device="cpu")
    values, ids = table.topk(min(max(job.n_logprobs or 0 for job in logits), table.shape[1]))
    own = table.gather(1, uploaded(tokens, table.device))
    # In one tensor, so that a GPU is waited for once. A float32 holds any id exactly.
    rows = torch.cat([own, values, ids.float()], 1).tolist()
    for job, (logprob, *best) in zip(logits, rows, strict=True):
        pairs = zip(map(int, best[len(best) // 2 :]), best[: job.n_logprobs], strict=False)
        job.logprobs.append(logprob)
        job.top_logprobs.append(dict(pairs))
