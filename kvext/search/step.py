"""The one step, which every front takes: logits, masks, sampling, and a token for each job."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from kvext.errors import InputError
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Chunking, Runtime
from kvext.sampling.inputs import Sample
from kvext.sampling.sampler import sample_each
from kvext.search.guidance import Mask, masks
from kvext.search.job import Job
from kvext.search.outputs import compute_logits
from kvext.search.scoring import logprobs_of, score_more
from kvext.search.sequence import Sequence

_MOST_SCORED = 128  # prompt tokens in one step, each of which takes a row of logits


class Outcome(NamedTuple):
    """Says what a step did for one job."""

    job: Job
    token: int | None  # None if the job has ended without a new token, or has failed
    has_ended: bool


def step(
    runtime: Runtime,
    jobs: list[Job],
    chunking: Chunking,
    given_logits: Mapping[Sequence, RowLogits] | None = None,
) -> list[Outcome]:
    """Give each job its next token, or set its `error`. One job's failure spoils no other.

    The model takes the jobs in their order. If the chunking stops after one pass, a job whose
    prompt is not yet through has no outcome. `given_logits` are used in place of the model's.
    """
    scoring = [job for job in jobs if job.prompt_scoring and job.is_scoring]
    if scoring:
        _score_prompts(runtime, scoring, chunking)
        jobs = [job for job in jobs if job not in scoring]

    # Masks wait for the logits, so that they overlap a GPU's work and are not computed for each
    # chunk of a prompt. Only a grammar that may force a token, and so save a pass, goes first.
    guided = [job for job in jobs if job.guide]
    allowed = _masks(filter(_skips_forced, guided)) if guided else {}
    logits = _forced_logits(allowed) if allowed else {}
    logits.update(given_logits or ())
    logits |= next_logits(runtime, jobs, chunking, skipped=logits)
    if guided:
        allowed |= _masks(j for j in guided if j.sequence in logits and not _skips_forced(j))
    ready = [job for job in jobs if job.sequence in logits]

    samples = sample_jobs(ready, logits, allowed)
    _note_logprobs(samples, logits)
    outcomes = []
    for job in ready:
        if job.n_reused is None:
            job.n_reused = job.sequence.row.n_reused
        token = job.advance(samples[job]) if job in samples else None
        outcomes.append(Outcome(job, token, job.has_ended))
    return outcomes


def next_logits(
    runtime: Runtime, jobs: list[Job], chunking: Chunking, skipped: Mapping[Sequence, object]
) -> dict[Sequence, RowLogits]:
    """Return the logits of the jobs' live sequences, and speculate wherever a pass is needed."""
    sequences = []
    for job in jobs:
        for sequence in job.live_sequences():
            if sequence not in skipped:
                sequences.append(sequence)
                if sequence.logits is None:
                    job.speculate(sequence)
    compute_logits(runtime, sequences, chunking)
    return {each: each.logits for each in sequences if each.logits is not None}


def sample_jobs(
    jobs: list[Job],
    logits: Mapping[Sequence, RowLogits],
    allowed: Mapping[Sequence, Mask | InputError],
) -> dict[Job, list[Sample]]:
    """Sample for all live sequences at once. A job that fails gets its `error`, and no entry."""
    inputs = []
    owners = []
    for job in jobs:
        for index, sequence in enumerate(job.live_sequences()):
            mask = allowed.get(sequence)
            if isinstance(mask, InputError):
                job.error = mask
            else:
                inputs.append(job.sampling_input(index, logits[sequence], mask))
                owners.append(job)
    samples: dict[Job, list[Sample]] = {}
    for job, sample in zip(owners, sample_each(inputs), strict=True):
        if isinstance(sample, InputError):
            job.error = sample
        else:
            samples.setdefault(job, []).append(sample)
    return {job: own for job, own in samples.items() if not job.error}


def _score_prompts(runtime: Runtime, jobs: list[Job], chunking: Chunking) -> None:
    """Score a part of the jobs' prompts. A job that is through takes over the K/V."""
    scorings = {job: job.prompt_scoring for job in jobs if job.prompt_scoring}
    score_more(runtime, list(scorings.values()), chunking, _MOST_SCORED)
    for job, scoring in scorings.items():
        if scoring.is_done:
            runtime.rows.share_prefix(job.sequence.row, scoring.row, scoring.row.n_cached)
            runtime.rows.pause(scoring.row)


def _skips_forced(job: Job) -> bool:
    """Return whether the job takes forced tokens without logits, which logprobs would need."""
    options = job.options
    return bool(options.grammar and options.grammar.skips_forced) and options.n_logprobs is None


def _masks(jobs: Iterable[Job]) -> dict[Sequence, Mask | InputError]:
    return masks({each: job.guide for job in jobs if job.guide for each in job.live_sequences()})


def _forced_logits(allowed: Mapping[Sequence, Mask | InputError]) -> dict[Sequence, RowLogits]:
    """Return stand-in logits for each sequence whose mask leaves only one token."""
    return {
        sequence: RowLogits(np.zeros(len(mask), np.float32))
        for sequence, mask in allowed.items()
        if isinstance(mask, np.ndarray) and np.count_nonzero(mask) == 1
    }


def _note_logprobs(samples: dict[Job, list[Sample]], logits: Mapping[Sequence, RowLogits]) -> None:
    jobs = [job for job in samples if job.options.n_logprobs is not None]
    if not jobs:
        return
    table = torch.stack([torch.as_tensor(logits[job.sequence].stored) for job in jobs])
    tokens = [samples[job][0].token for job in jobs]
    n_best = [job.options.n_logprobs or 0 for job in jobs]
    for job, found in zip(jobs, logprobs_of(table, tokens, n_best), strict=True):
        job.logprobs.append(found)
