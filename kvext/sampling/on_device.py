"""Answers questions on the GPU, with one wait for all of them. Only the choices come back."""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.errors import InputError
from kvext.ops import native, self_check
from kvext.ops.uploads import uploaded
from kvext.sampling.candidates import COLDEST, HOTTEST, SamplingParams, no_choice
from kvext.sampling.inputs import Ranked, Sample, SamplingInput
from kvext.sampling.processing import Processing

# As in csrc/cuda/kernels.h.
_RANKED = np.dtype([("id", "i4"), ("value", "f4"), ("key", "f4")])
_ROWS_AT_ONCE = 256  # the kernel works on a copy of their logits
_ONLY_THE_BEST = SamplingParams(top_p=1e-30)


def sample_on_device(questions: list[SamplingInput]) -> list[Sample | InputError]:
    rows = [cast(Tensor, question.logits.stored) for question in questions]
    device, vocab_size = rows[0].device, len(rows[0])
    most_ranked = max(min(q.ranking.n_tokens, vocab_size) if q.ranking else 0 for q in questions)
    results = torch.empty(len(rows), 1 + most_ranked, 3, dtype=torch.int32, device=device)
    queue = native.cuda_queue(device, self_check.fast_paths(device))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part, masks = slice(first, first + _ROWS_AT_ONCE), _Masks(vocab_size)
        rules = np.array([_rule(question, masks) for question in questions[part]], native.RULE)
        words = np.concatenate([rules.view(np.int32), *masks.words])
        rule_words, mask_words = uploaded(torch.from_numpy(words), device).tensor_split(
            [rules.nbytes // 4]
        )
        queue.choose(
            results[part],
            _with_additions(torch.stack(rows[part]), questions[part]),
            rule_words.view(len(rules), -1),
            mask_words.view(len(masks.words), masks.n_words),
        )
    return [_outcome(row) for row in results.cpu().numpy().view(_RANKED)[..., 0].tolist()]


def _with_additions(logits: Tensor, questions: list[SamplingInput]) -> Tensor:
    added = {
        i: q.processing.added
        for i, q in enumerate(questions)
        if q.processing and q.processing.added
    }
    if added:
        places = np.concatenate([ids + row * logits.shape[1] for row, (ids, _) in added.items()])
        values = np.concatenate([values for _, values in added.values()])
        index, source = (uploaded(torch.from_numpy(x), logits.device) for x in (places, values))
        logits.view(-1).index_add_(0, index, source)
    return logits


class _Masks:
    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.n_words = vocab_size, -(-vocab_size // 32)
        self.words: list[NDArray[np.int32]] = []

    def add(self, members: NDArray[Any] | list[int] | None) -> int:
        """From ids, or from a flag for each id. Returns the mask's index, or -1 for none."""
        if members is None or not len(members):
            return -1
        flags = np.zeros(self.n_words * 32, np.bool_)
        flags[: self.vocab_size][members] = True
        self.words.append(np.packbits(flags, bitorder="little").view(np.int32))
        return len(self.words) - 1


def _rule(question: SamplingInput, masks: _Masks) -> tuple[float, ...]:
    _, processing, sampling, uniform, ranking = question
    allowed, penalised, penalty, banned, _ = processing or Processing()
    limits = sampling or SamplingParams()
    temperature, top_k, top_p, min_p = _ONLY_THE_BEST if limits.temperature < COLDEST else limits
    seed = int(ranking.random.integers(2**64, dtype=np.uint64)) if ranking and sampling else 0
    return (
        *(uniform, top_p or 1, seed),
        *(penalty, min(temperature, HOTTEST), min_p, ranking.offset if ranking else 0),
        *(masks.add(allowed), masks.add(penalised), masks.add(banned)),
        *(min(top_k, masks.vocab_size), sampling is not None, ranking.n_tokens if ranking else 0),
    )


def _outcome(places: list[tuple[int, float, float]]) -> Sample | InputError:
    (token, top, _), *ranked = places
    if not math.isfinite(top):
        return no_choice(token, top)
    return Sample(token, tuple(Ranked(*place) for place in sorted(ranked) if place[0] >= 0))
