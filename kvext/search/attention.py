"""Measures how much attention a sequence's last tokens pay to each of its tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.cache.step import Segment, Step
from kvext.ops.attention_weights import add_weights
from kvext.ops.backend import AttentionRule, LayerPages, StepIndices
from kvext.runtime.observer import UNOBSERVED, Observer
from kvext.runtime.runtime import Chunking, Runtime
from kvext.search.sequence import Sequence


def mean_attention(
    runtime: Runtime, sequence: Sequence, n_queries: int, chunking: Chunking
) -> NDArray[np.float32]:
    """Return the mean weights of the last real tokens, [n_attention_layers, n_heads, length].

    The cache keeps no queries, so those tokens run again, over the K/V that is there. They run on a
    fork, because a row that changes its rope regime would lose any compacted K/V.
    """
    attentions = runtime.architecture.attentions
    n_heads = max(attention.n_heads for attention in attentions.values())
    shape = len(attentions), n_heads, sequence.n_real
    totals = torch.zeros(shape, dtype=torch.float32, device=runtime.storage.block.device)
    by_layer = dict(zip(attentions, totals, strict=True))

    def observer_of(step: Step) -> Observer:
        wanted = step.logit_index  # They are the last tokens of the step's one segment.
        if not wanted:
            return UNOBSERVED
        queries = Segment(wanted[0], len(wanted), step.segments[0].kv_len)

        def add(
            layer: int, q: Tensor, pages: LayerPages, indices: StepIndices, rule: AttentionRule
        ) -> None:
            add_weights(by_layer[layer][: q.shape[1]], q, pages, indices, rule, queries)

        return Observer(on_queries=add)

    row = sequence.fork().row
    observed = chunking._replace(observer_of=observer_of, on_restart=totals.zero_)
    runtime.forward({row: n_queries}, observed, lambda _targets, _states: None, hidden=True)
    means = totals.div_(n_queries).cpu().numpy()
    if not sequence.padding:
        return means
    # Each pad goes before the real token that has as many real tokens before it.
    return np.insert(means, list(map(sequence.n_real_before, sequence.padding)), 0, axis=2)
