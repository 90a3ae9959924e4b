"""Rotary position embedding: its frequencies, and the regime that a sequence's length selects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.settings import Settings

SHORT, LONG = 0, 1


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


def slowed(rope: Rope, settings: Settings, key: str) -> Rope:
    """With each pair's frequency divided by its own factor, which is how GGUF holds llama3's."""
    if not isinstance(rope, FrequencyRope):
        raise settings.error(f"{key} has no frequencies to change")
    factors = np.array(settings.numbers(key, rope.n_pairs), np.float32)
    return replace(rope, frequencies=rope.frequencies / factors)


Scaling = Callable[[Settings, Tensor], Rope]
SCALINGS: dict[str, Scaling] = {"default": plain, "llama3": llama3}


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
    return scaling(settings, _periods(theta, rotary_dim // 2))


def rope_settings(config: Settings) -> Settings:
    """transformers 5 writes `rope_parameters`; earlier versions wrote `rope_scaling`."""
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
