"""Which experts a token goes to: Phi-3.5-MoE's sparsemixer, without its training noise."""

import torch
from torch import Tensor


def route(scores: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    """From [n_tokens, n_experts] to each token's two experts and their weights, both [n_tokens, 2].

    An expert's weight is its softmax among those that nearly tie with it. The two weights are not
    normalised together, so they often sum to 2.
    """
    left = scores.float()
    experts, weights = [], []
    for _ in range(2):
        top, best = left.max(1, keepdim=True)
        is_far = (top - scores) / torch.maximum(scores.abs(), top) > 2 * jitter
        experts.append(best)
        weights.append(left.masked_fill(is_far, -torch.inf).softmax(1).gather(1, best))
        left = left.scatter(1, best, -torch.inf)
    return torch.cat(experts, 1), torch.cat(weights, 1)
