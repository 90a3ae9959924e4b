"""Tells one model from another. Saved states hold the result, so it must never change."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.checks import ceil_div
from kvext.nn.architecture import Architecture, Tensors
from kvext.nn.layers.experts import Experts
from kvext.ops.quantized import Weight

_SAMPLES = 1024


class Fingerprinter:
    """Wraps a checkpoint's tensors, and takes a checksum of each as it is read.

    A hash of every byte would double the time that a load takes.
    """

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

    def result(self, arch: Architecture) -> str:
        """Return the model's fingerprint. Call this once every weight has been read."""
        text = json.dumps([_settings(arch), sorted(self._digests.items())])
        return hashlib.sha256(text.encode()).hexdigest()


def _settings(arch: Architecture) -> list[Any]:
    """Return the settings that change the logits without changing a weight.

    The rope's frequencies are left out, because their last bits vary from machine to machine.
    """
    base = arch.base_attention
    feed_forward = arch.base_feed_forward
    experts = feed_forward if isinstance(feed_forward, Experts) else None
    mlp = feed_forward.mlp if isinstance(feed_forward, Experts) else feed_forward
    # A recurrent layer is listed as if it had the base attention.
    attentions = [arch.attentions.get(index, base) for index in range(arch.n_layers)]
    heads = [base.n_heads, base.n_kv_heads, base.head_dim]
    settings: list[Any] = [
        [*heads, arch.rope.threshold, arch.layer_norm, mlp.activation],
        _rounded(arch.norm_eps, mlp.activation_limit, experts.jitter if experts else 0),
        _rounded(arch.embedding_scale, arch.logit_scale),
        [[*_rounded(each.rule.scale), each.rule.window, each.rule.sparsity] for each in attentions],
    ]
    # An entry is added only for the models that need it, so that no other's fingerprint changes.
    if experts and experts.routing != "sparse_mixer":
        settings.append([experts.n_experts, experts.n_chosen, mlp.size, experts.routing])
    is_uniform = (
        len(arch.ropes) == 1
        and len(arch.attentions) == arch.n_layers
        and all(layer.feed_forward == feed_forward for layer in arch.layers)
    )
    if arch.logit_cap or not is_uniform:
        layers = [[arch.ropes.index(each.rope), each.kv_source] for each in attentions]
        settings.append([arch.logit_cap, layers])
    if scale := base.query_scale:
        settings.append([*_rounded(scale.beta), scale.period])
    if any(caps := [each.rule.score_cap for each in attentions]):
        settings.append(_rounded(*caps))
    return settings


def _rounded(*numbers: float) -> list[str]:
    return [f"{number:.6g}" for number in numbers]


def _parts(weight: Weight) -> Sequence[Tensor]:
    if isinstance(weight, Tensor):
        return [weight]
    if len(weight.stored) != 2 or weight.format.bits != 4 or weight.format.group <= 32:
        return weight.stored
    # Saved states hash a symmetric int4 export as if its groups were of 32, so regroup it.
    codes, scales = weight.stored
    n_blocks = ceil_div(weight.n_inputs, 32)
    repeated = scales.repeat_interleave(weight.format.group // 32, 1)
    return codes[:, : 16 * n_blocks], repeated[:, :n_blocks]


def _digest(tensor: Tensor) -> str:
    """Hash a sum, which shows a change anywhere, and a sample, which shows a change of order."""
    if tensor.ndim == 2 and tensor.T.is_contiguous():
        tensor = tensor.T
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    words = data[: len(data) // 8 * 8].view(np.uint64)
    parts = _sum(words), words[:: len(words) // _SAMPLES | 1], data[words.nbytes :]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def _sum(words: NDArray[np.uint64]) -> np.uint64:
    """Return the sum modulo 2^64. It is the first read of a file's pages, so all threads take part.

    Torch cannot view an array that is read-only or not aligned.
    """
    if words.flags.writeable and words.flags.aligned:
        return np.uint64(int(torch.from_numpy(words.view(np.int64)).sum()) % 2**64)
    return np.uint64(words.sum())
