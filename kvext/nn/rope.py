"""Rotary position embedding: its frequencies, and the regime that a sequence's length selects."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.settings import LARGEST_SIZE, Settings

SHORT, LONG = 0, 1
_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
# The keys that a rope's settings may have, whatever its type and the model's family.
_KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "rope_embedding_base", "factor", _ORIGINAL, _SHARE),
    *("attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("low_freq_factor", "high_freq_factor", "llama_4_scaling_beta"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
    # These change nothing for text.
    *("mrope_section", "mrope_interleaved", "max_position_embeddings", "finetuned"),
}


@dataclass(frozen=True, eq=False)
class Rope(ABC):
    """Gives the cosines and sines by which a token's q and k are rotated, from its position."""

    n_pairs: int
    threshold: int | None  # the length of the longest sequence in the short regime

    def regime_of(self, length: int) -> int:
        return LONG if self.threshold is not None and length > self.threshold else SHORT

    @abstractmethod
    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        """Fill out [n_tokens, 2, n_pairs] with cosines, then sines."""


@dataclass(frozen=True, eq=False)
class FrequencyRope(Rope):
    """A rope that computes each step's angles, so that no table grows with the context."""

    frequencies: NDArray[np.float32]  # [n_regimes, n_pairs]
    magnitudes: tuple[float, ...]  # of cos and sin, in each regime

    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        angles = self.frequencies.take(regimes, 0)
        angles *= np.asarray(positions, np.float32)[:, None]
        np.cos(angles, out=out[:, 0])
        np.sin(angles, out=out[:, 1])
        if set(self.magnitudes) != {1}:
            out *= np.asarray(self.magnitudes, np.float32).take(regimes)[:, None, None]


@dataclass(frozen=True, eq=False)
class TableRope(Rope):
    """A rope that looks its cosines and sines up in an ONNX export's tables."""

    tables: list[tuple[Tensor, Tensor]]  # each regime's cosines and sines, [n_positions, n_pairs]

    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        for regime in set(regimes):
            chosen = np.asarray(regimes) == regime
            rows = torch.from_numpy(np.asarray(positions)[chosen])
            for half, table in enumerate(self.tables[regime]):
                out[chosen, half] = table[rows].float().numpy()


@dataclass(frozen=True, eq=False)
class QueryScale(Rope):
    """Multiplies a query by a factor that grows with its position, to keep attention sharp.

    The factor is 1 + beta * ln(1 + position // period). It has the form of a rope whose angles
    are all 0 and whose magnitude is that factor, so the rope's kernel can apply it.
    """

    beta: float
    period: int

    def rotate(
        self, out: NDArray[np.float32], positions: Sequence[int], regimes: Sequence[int]
    ) -> None:
        n_periods = np.asarray(positions) // self.period
        out[:, 0] = 1 + self.beta * np.log1p(n_periods)[:, None]
        out[:, 1] = 0


def rotate_in_grid(
    rope: Rope,
    out: NDArray[np.float32],
    places: Sequence[NDArray[np.int64]],
    grid_pairs: tuple[int, int],
) -> None:
    """Change the rotations of an image's tokens, which `out` has for the image's start.

    `places` has the tokens' positions by row, and then by column. The pairs take turns: the first
    of each three keeps the start, the second takes the row and the third the column, until those
    two have as many pairs as `grid_pairs` says.
    """
    rotation = np.empty_like(out)
    for part, (positions, n_pairs) in enumerate(zip(places, grid_pairs, strict=True), 1):
        rope.rotate(rotation, positions.tolist(), [SHORT] * len(out))
        pairs = slice(part, 3 * n_pairs, 3)
        out[..., pairs] = rotation[..., pairs]


def _one_regime(frequencies: Tensor) -> Rope:
    return FrequencyRope(len(frequencies), None, frequencies[None].numpy(), (1.0,))


NONE = FrequencyRope(0, None, np.empty((1, 0), np.float32), (1.0,))


def _periods(theta: float, n_pairs: int) -> Tensor:
    """Return the inverse of each pair's unscaled frequency.

    It is computed in torch's float32, as in training, because an error in the last bit grows with
    the position.
    """
    return theta ** (torch.arange(n_pairs, dtype=torch.float32, device="cpu") / n_pairs)


def plain(settings: Settings, periods: Tensor) -> Rope:
    return _one_regime(1 / periods)


def linear(settings: Settings, periods: Tensor) -> Rope:
    return _one_regime(1 / periods / settings.number("factor"))


def proportional(settings: Settings, periods: Tensor) -> Rope:
    """Return a rope that rotates only the pairs with the highest frequencies."""
    frequencies = 1 / periods / settings.number("factor", 1.0)
    frequencies[int(min(settings.number(_SHARE, 1.0), 1) * len(periods)) :] = 0
    return _one_regime(frequencies)


def yarn(settings: Settings, periods: Tensor) -> Rope:
    """Return YaRN's rope, which also sharpens attention a little.

    It slows the pairs that rotate only a few times within the original context, keeps those that
    rotate often, and blends the two for the pairs between.
    """
    n_pairs = len(periods)
    theta = settings.number("rope_theta", low=1.001)
    original = settings.size(_ORIGINAL)
    factor = settings.number("factor", settings.size("max_position_embeddings") / original)

    def pair_that_rotates(key: str, default: float) -> float:
        n_rotations = settings.number(key, 0.0, low=0) or default
        return n_pairs * math.log(original / (2 * math.pi * n_rotations), theta)

    def sharpening(weight: float) -> float:
        return 1 + weight * math.log(max(factor, 1)) / 10

    low = pair_that_rotates("beta_fast", 32)
    high = pair_that_rotates("beta_slow", 1)
    if settings.flag("truncate", "truncate" not in settings.nulls):
        low, high = math.floor(low), math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * n_pairs - 1)
    pairs = torch.arange(n_pairs, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    own, whole = (settings.number(key, 0.0, low=0) for key in ("mscale", "mscale_all_dim"))
    derived = sharpening(own) / sharpening(whole) if own and whole else sharpening(1)
    magnitude = settings.number("attention_factor", derived)
    return FrequencyRope(n_pairs, None, frequencies[None].numpy(), (magnitude,))


def llama3(settings: Settings, periods: Tensor) -> Rope:
    """Divide the low frequencies by `factor`, keep the high ones, and blend those between."""
    low = settings.number("low_freq_factor")
    high = settings.number("high_freq_factor")
    if high <= low:
        raise settings.error(f"high_freq_factor is {high}, but must exceed low_freq_factor, {low}")
    frequencies = 1 / periods
    n_rotations = settings.size(_ORIGINAL) * frequencies / (2 * math.pi)
    kept = ((n_rotations - low) / (high - low)).clamp(0, 1)
    scaled = (1 - kept) * frequencies / settings.number("factor") + kept * frequencies
    return _one_regime(scaled)


def longrope(
    settings: Settings, periods: Tensor, threshold: int, magnitudes: tuple[float, float]
) -> Rope:
    """Return a rope with two regimes. Past the threshold, all positions take the long factors."""
    factors = [settings.numbers(key, len(periods)) for key in ("short_factor", "long_factor")]
    frequencies = 1 / (periods.new_tensor(factors) * periods)
    return FrequencyRope(len(periods), threshold, frequencies.numpy(), magnitudes)


def divided(rope: Rope, settings: Settings, key: str) -> Rope:
    """Divide each pair's frequency by its own factor. GGUF stores Llama 3's scaling that way."""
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
    head_dim: int,
    theta: float = 1e4,
    scalings: dict[str, Scaling] = SCALINGS,
    theta_key: str = "rope_theta",
    share: float | None = None,
) -> Rope:
    """Return the rope that the config describes.

    `theta` is the family's default. So is `share`, the part of a head that is rotated, which is
    None for a family that can only rotate whole heads.
    """
    settings = rope_settings(config)
    if nested := [key for key, value in settings.values.items() if isinstance(value, dict)]:
        raise settings.error(
            f"{nested[0]:.40} has settings of its own, but all layers share a rope"
        )
    warn_of_unknown_keys(settings, _KNOWN_KEYS)
    scaling = settings.choice(_type_key(settings), "default", scalings)
    theta = settings.number(theta_key, config.number(theta_key, theta))
    given_share = settings.number(_SHARE, config.number(_SHARE, share or 1.0))
    n_rotated = _n_rotated(config, head_dim, given_share, is_partial=share is not None)
    settings = settings.with_values(rope_theta=theta, partial_rotary_factor=given_share)
    if _type(settings) in ("yarn", "llama3"):
        settings = settings.with_values(
            max_position_embeddings=config.size("max_position_embeddings"),
            original_max_position_embeddings=_original_context(config),
        )
    return scaling(settings, _periods(theta, n_rotated // 2))


def _n_rotated(config: Settings, head_dim: int, share: float, is_partial: bool) -> int:
    """Return how many of a head's elements the rope spans, if its config asks for that share."""
    kind = _type(rope_settings(config))
    if kind == "proportional":  # It spans the head, and gives the other pairs a frequency of 0.
        return head_dim
    if is_partial:
        if share > 1 or int(head_dim * share) % 2:
            raise config.error(f"{_SHARE} is {share}, but must pick an even part of {head_dim}")
        return int(head_dim * share)
    # In these families, transformers ignores the share if the rope is plain, and fails otherwise.
    if share != 1 and kind != "default":
        raise config.error(f"{_SHARE} is {share}, but this family rotates whole heads")
    return head_dim


def warn_of_unknown_keys(settings: Settings, known: Set[str]) -> None:
    """Warn of keys that transformers ignores too, but that were likely meant to have an effect."""
    for key in sorted(settings.values.keys() - known):
        warnings.warn(
            f"{settings.origin}: {key:.40} has no effect, in kvext as in transformers", stacklevel=2
        )


def read_query_scale(config: Settings, head_dim: int) -> QueryScale | None:
    """Return the scale of queries that the rope's settings describe, if they have one."""
    if not (beta := rope_settings(config).number("llama_4_scaling_beta", 0.0, low=0)):
        return None
    return QueryScale(head_dim // 2, None, beta, _original_context(config))


def _original_context(config: Settings) -> int:
    """Return the context length before any scaling. A top-level key wins over the rope's own."""
    context = config.size("max_position_embeddings")
    return config.size(_ORIGINAL, rope_settings(config).size(_ORIGINAL, context))


def _type_key(settings: Settings) -> str:
    return "rope_type" if "rope_type" in settings else "type"


def _type(settings: Settings) -> str:
    return settings.text(_type_key(settings), "default")


def context_length(config: Settings) -> int:
    """Return the context length, or the length that YaRN reaches if that is greater.

    People who add YaRN to a config seldom raise `max_position_embeddings` to match.
    """
    context = config.size("max_position_embeddings")
    settings = rope_settings(config)
    if _type(settings) != "yarn":
        return context
    reach = _original_context(config) * settings.number("factor", 1.0)
    return max(context, int(min(reach, LARGEST_SIZE)))


def with_default_settings(config: Settings, default: dict[str, Any]) -> Settings:
    """Return the config, with the family's own rope if `rope_parameters` is absent or null."""
    return config if "rope_parameters" in config else config.with_values(rope_parameters=default)


def rope_settings(config: Settings) -> Settings:
    """Return `rope_parameters`, or `rope_scaling` as transformers wrote it before version 5."""
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
