"""Log-probabilities of tokens, and of the best ids in their places, from the raw logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvext.ops.uploads import uploaded
from kvext.runtime.logits import RowLogits


class Scored(NamedTuple):
    token: int
    logprob: float
    best: dict[int, float]  # best first


def scored(
    logits: Sequence[RowLogits], tokens: Sequence[int], n_best: Sequence[int]
) -> list[Scored]:
    table = torch.stack([torch.as_tensor(row.stored) for row in logits]).log_softmax(1)
    values, ids = table.topk(min(max(n_best), table.shape[1]))
    own = table.gather(1, uploaded(torch.tensor(tokens, device="cpu")[:, None], table.device))
    # In one tensor, so that a GPU is waited for once. A float32 holds any id exactly.
    rows = torch.cat([own, values, ids.float()], 1).tolist()
    return [
        Scored(token, logprob, dict(zip(map(int, best[len(best) // 2 :][:n]), best, strict=False)))
        for token, n, (logprob, *best) in zip(tokens, n_best, rows, strict=True)
    ]
