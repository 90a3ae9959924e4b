"""Tells one model from another. Saved states hold the result, so it must never change."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvext.nn.architecture import Architecture, Tensors
from kvext.ops.quantized import Weight

_SAMPLES = 1024


class Fingerprinter:
    """A checkpoint's tensors, each summed as it is read. To hash all would double the load time."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._digests: dict[str, list[str]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Weight:
        weight = self._tensors[name]
        if name not in self._digests:
            self._digests[name] = list(map(_digest, _parts(weight)))
        return weight

    def result(self, a: Architecture) -> str:
        """Once every weight has been read. The rope is left out: its last bits vary by machine."""
        jitter = a.routing.jitter if a.routing else 0
        settings: list[Any] = [
            [a.n_heads, a.n_kv_heads, a.head_dim, a.rope.threshold, a.layer_norm, a.activation],
            [f"{x:.6g}" for x in (a.norm_eps, a.activation_limit, jitter)],
            [f"{x:.6g}" for x in (a.embedding_scale, a.logit_scale)],
            [[f"{rule.scale:.6g}", rule.window, rule.sparsity] for rule in a.attention],
        ]
        # Families that came later have more, which must add nothing for those before.
        if a.routing and a.routing.kind != "sparse_mixer":
            settings.append(a.routing[:4])
        if a.other_layers or a.logit_cap:
            settings.append([a.logit_cap, [[a.ropes.index(k.rope), k.reads] for k in a.layers]])
        text = json.dumps([settings, sorted(self._digests.items())])
        return hashlib.sha256(text.encode()).hexdigest()


def _parts(weight: Weight) -> Sequence[Tensor]:
    if isinstance(weight, Tensor):
        return [weight]
    if len(weight.stored) != 2 or weight.format.bits != 4 or weight.format.group <= 32:
        return weight.stored
    # Saved states know a symmetric int4 export by its codes and scales in groups of 32.
    (codes, scales), n_blocks = weight.stored, -(-weight.n_inputs // 32)
    repeated = scales.repeat_interleave(weight.format.group // 32, 1)
    return codes[:, : 16 * n_blocks], repeated[:, :n_blocks]


def _digest(tensor: Tensor) -> str:
    """The sum sees a change anywhere, and the sample sees a change of order."""
    if tensor.ndim == 2 and tensor.T.is_contiguous():
        tensor = tensor.T
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    words = data[: len(data) // 8 * 8].view(np.uint64)
    parts = words.sum(), words[:: len(words) // _SAMPLES | 1], data[words.nbytes :]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()
