"""Rotary position embedding: its frequencies, and the regime that a sequence's length selects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.settings import LARGEST_SIZE, Settings

SHORT, LONG = 0, 1


@dataclass(frozen=True, eq=False)
class Rope(ABC):
    n_pairs: int
    threshold: int | None  # the longest sequence in the short regime

    def regime_of(self, length: int) -> int:
        return LONG if self.threshold is not None and length > self.threshold else SHORT

    @abstractmethod
    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        """Fill out [n_tokens, 2, n_pairs] with cosines, then sines."""


@dataclass(frozen=True, eq=False)
class FrequencyRope(Rope):
    """A step computes its own angles, so there is no table to grow with the context."""

    frequencies: NDArray[np.float32]  # [n_regimes, n_pairs]
    magnitudes: tuple[float, ...]  # of cos and sin, in each regime

    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        chosen = np.asarray(regimes)
        angles = np.asarray(positions, np.float32)[:, None] * self.frequencies[chosen]
        np.cos(angles, out=out[:, 0])
        np.sin(angles, out=out[:, 1])
        if any(magnitude != 1 for magnitude in self.magnitudes):
            out *= np.asarray(self.magnitudes, np.float32)[chosen, None, None]


@dataclass(frozen=True, eq=False)
class TableRope(Rope):
    tables: list[tuple[Tensor, Tensor]]  # each regime's cosines and sines, [n_positions, n_pairs]

    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        for regime in set(regimes):
            chosen = np.asarray(regimes) == regime
            rows = torch.from_numpy(np.asarray(positions)[chosen])
            for half, table in enumerate(self.tables[regime]):
                out[chosen, half] = table[rows].float().numpy()


def _one_regime(frequencies: Tensor) -> Rope:
    return FrequencyRope(len(frequencies), None, frequencies[None].numpy(), (1.0,))


NONE = FrequencyRope(0, None, np.empty((1, 0), np.float32), (1.0,))


def _periods(theta: float, n_pairs: int) -> Tensor:
    """In torch's float32, as the models were trained: a last-bit change grows with position."""
    return theta ** (torch.arange(n_pairs, dtype=torch.float32, device="cpu") / n_pairs)


def plain(settings: Settings, periods: Tensor) -> Rope:
    return _one_regime(1 / periods)


def linear(settings: Settings, periods: Tensor) -> Rope:
    return _one_regime(1 / periods / settings.number("factor"))


def proportional(settings: Settings, periods: Tensor) -> Rope:
    """Only the fastest pairs turn."""
    frequencies = 1 / periods / settings.number("factor", 1.0)
    frequencies[int(min(settings.number("partial_rotary_factor", 1.0), 1) * len(periods)) :] = 0
    return _one_regime(frequencies)


def yarn(settings: Settings, periods: Tensor) -> Rope:
    """Slows the pairs that turn few times in the original context, keeps those that turn often,
    blends between, and sharpens attention a little."""
    n_pairs, theta = len(periods), settings.number("rope_theta", low=1.001)
    original = settings.size("original_max_position_embeddings")
    factor = settings.number("factor", settings.size("max_position_embeddings") / original)

    def pair_that_turns(key: str, default: float) -> float:
        turns = settings.number(key, 0.0, low=0) or default
        return n_pairs * math.log(original / (2 * math.pi * turns), theta)

    def sharpening(weight: float) -> float:
        return 1 + weight * math.log(max(factor, 1)) / 10

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * n_pairs - 1)
    pairs = torch.arange(n_pairs, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    own, whole = (settings.number(key, 0.0, low=0) for key in ("mscale", "mscale_all_dim"))
    derived = sharpening(own) / sharpening(whole) if own and whole else sharpening(1)
    magnitude = settings.number("attention_factor", derived)
    return FrequencyRope(n_pairs, None, frequencies[None].numpy(), (magnitude,))


def llama3(settings: Settings, periods: Tensor) -> Rope:
    """Slows the low frequencies by `factor`, keeps the high ones, and blends between."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.error(f"high_freq_factor is {high}, but must exceed low_freq_factor, {low}")
    frequencies = 1 / periods
    turns = settings.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    scaled = (1 - kept) * frequencies / settings.number("factor") + kept * frequencies
    return _one_regime(scaled)


def longrope(
    settings: Settings, periods: Tensor, threshold: int, magnitudes: tuple[float, float]
) -> Rope:
    """Past the threshold, the long factors hold for every position, the early ones too."""
    factors = [settings.numbers(key, len(periods)) for key in ("short_factor", "long_factor")]
    frequencies = 1 / (periods.new_tensor(factors) * periods)
    return FrequencyRope(len(periods), threshold, frequencies.numpy(), magnitudes)


def divided(rope: Rope, settings: Settings, key: str) -> Rope:
    """With each pair's frequency divided by its own factor, which is how GGUF holds llama3's."""
    if not isinstance(rope, FrequencyRope):
        raise settings.error(f"{key} has no frequencies to change")
    factors = np.array(settings.numbers(key, rope.n_pairs), np.float32)
    return replace(rope, frequencies=rope.frequencies / factors)


Scaling = Callable[[Settings, Tensor], Rope]
SCALINGS: dict[str, Scaling] = {
    "default": plain,
    "llama3": llama3,
    "linear": linear,
    "yarn": yarn,
    "proportional": proportional,
}


def read_rope(
    config: Settings,
    rotary_dim: int,
    theta: float = 1e4,
    scalings: dict[str, Scaling] = SCALINGS,
    theta_key: str = "rope_theta",
) -> Rope:
    """`theta` is the family's default."""
    settings = rope_settings(config)
    kind = "rope_type" if "rope_type" in settings else "type"
    scaling = settings.choice(kind, "default", scalings)
    theta = settings.number(theta_key, config.number(theta_key, theta))
    filled = Settings(_with_contexts(config, settings) | {"rope_theta": theta}, settings.origin)
    return scaling(filled, _periods(theta, rotary_dim // 2))


def _with_contexts(config: Settings, settings: Settings) -> dict[str, Any]:
    """YaRN takes the lengths that it lacks from the model's own."""
    if "yarn" not in (settings.values.get("rope_type"), settings.values.get("type")):
        return settings.values
    key, context = "original_max_position_embeddings", config.size("max_position_embeddings")
    original = config.size(key, settings.size(key, context))
    return settings.values | {key: original, "max_position_embeddings": context}


def context_length(config: Settings) -> int:
    """Those who add YaRN to a config seldom raise its length to what YaRN then reaches."""
    context, settings = config.size("max_position_embeddings"), rope_settings(config)
    if "yarn" not in (settings.values.get("rope_type"), settings.values.get("type")):
        return context
    original = settings.size("original_max_position_embeddings", context)
    return max(context, int(min(original * settings.number("factor", 1.0), LARGEST_SIZE)))


def rotary_dim(config: Settings, head_dim: int, share: float = 1.0) -> int:
    """`share` is the family's default."""
    key = "partial_rotary_factor"
    share = rope_settings(config).number(key, config.number(key, share))
    if share > 1 or int(head_dim * share) % 2:
        raise config.error(f"{key} is {share}, but must pick an even part of {head_dim}")
    return int(head_dim * share)


def rope_settings(config: Settings) -> Settings:
    """transformers 5 writes `rope_parameters`; earlier versions wrote `rope_scaling`."""
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
