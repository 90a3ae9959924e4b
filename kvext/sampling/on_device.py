"""Samples rows on the GPU, with one wait for all of them. Only tokens come back to the host."""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.checks import ceil_div
from kvext.errors import InputError
from kvext.ops import native, self_check
from kvext.ops.uploads import uploaded
from kvext.sampling.candidates import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    SamplingParams,
    no_token_error,
)
from kvext.sampling.inputs import Ranked, Sample, SamplingInput
from kvext.sampling.processing import Processing

# This is the struct Ranked of csrc/cuda/kernels.h.
_RANKED = np.dtype([("id", "i4"), ("value", "f4"), ("key", "f4")])
_ROWS_AT_ONCE = 256  # bounds the copy of the logits that the kernel overwrites
_ONLY_THE_BEST = SamplingParams(top_p=1e-30)


def sample_on_device(inputs: list[SamplingInput]) -> list[Sample | InputError]:
    rows = [cast(Tensor, each.logits.stored) for each in inputs]
    device = rows[0].device
    vocab_size = len(rows[0])
    most_ranked = max((each.ranking.n_tokens for each in inputs if each.ranking), default=0)
    most_ranked = min(most_ranked, vocab_size)
    results = torch.empty(len(rows), 1 + most_ranked, 3, dtype=torch.int32, device=device)
    queue = native.cuda_queue(device, self_check.fast_paths(device))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        masks = _Masks(vocab_size)
        rules = np.array([_rule(each, masks) for each in inputs[part]], native.RULE)
        # The rules and the masks share one upload.
        words = torch.from_numpy(np.concatenate([rules.view(np.int32), *masks.words]))
        rule_words, mask_words = uploaded(words, device).tensor_split([rules.nbytes // 4])
        queue.choose(
            results[part],
            _with_additions(torch.stack(rows[part]), inputs[part]),
            rule_words.view(len(rules), -1),
            mask_words.view(len(masks.words), masks.n_words),
        )
    on_host = results.cpu().numpy().view(_RANKED)[..., 0]
    return [_read_result(row) for row in on_host.tolist()]


def _with_additions(logits: Tensor, inputs: list[SamplingInput]) -> Tensor:
    """Add each row's logit bias, presence penalty and frequency penalty to `logits`, in place."""
    added = {
        row: each.processing.added
        for row, each in enumerate(inputs)
        if each.processing and each.processing.added
    }
    if added:
        places = np.concatenate([ids + row * logits.shape[1] for row, (ids, _) in added.items()])
        values = np.concatenate([values for _, values in added.values()])
        index, source = (uploaded(torch.from_numpy(x), logits.device) for x in (places, values))
        logits.view(-1).index_add_(0, index, source)
    return logits


class _Masks:
    """Collects the sets of tokens that the rules refer to, with one bit for each token."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.n_words = ceil_div(vocab_size, 32)
        self.words: list[NDArray[np.int32]] = []

    def add(self, members: NDArray[Any] | None) -> int:
        """Add a mask from ids, or from a flag for each id. Return its index, or -1 for no mask."""
        if members is None or not len(members):
            return -1
        flags = np.zeros(self.n_words * 32, np.bool_)
        flags[: self.vocab_size][members] = True
        self.words.append(np.packbits(flags, bitorder="little").view(np.int32))
        return len(self.words) - 1


def _rule(sampling_input: SamplingInput, masks: _Masks) -> tuple[float, ...]:
    """Return the fields of the kernel's rule for one row, in the order of `native.RULE`."""
    _, processing, sampling, uniform, ranking = sampling_input
    allowed, penalised, penalty, banned, _ = processing or Processing()
    params = sampling or SamplingParams()
    if params.temperature < MIN_TEMPERATURE:
        params = _ONLY_THE_BEST
    seed = int(ranking.random.integers(2**64, dtype=np.uint64)) if ranking and sampling else 0
    return (
        uniform,
        params.top_p or 1,
        seed,
        penalty,
        min(params.temperature, MAX_TEMPERATURE),
        params.min_p,
        ranking.offset if ranking else 0,
        masks.add(allowed),
        masks.add(penalised),
        masks.add(banned),
        min(params.top_k, masks.vocab_size),
        sampling is not None,
        ranking.n_tokens if ranking else 0,
    )


def _read_result(entries: list[tuple[int, float, float]]) -> Sample | InputError:
    """Read one row of the kernel's results: the token and the highest logit, then any ranking."""
    token, top, _ = entries[0]
    if not math.isfinite(top):
        return no_token_error(token, top)
    ranked = [Ranked(*entry) for entry in sorted(entries[1:])]
    return Sample(token, tuple(each for each in ranked if each.token >= 0))  # others are unused
