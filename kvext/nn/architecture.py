"""Everything in which one model differs from another, as data for the one decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from kvext.cache.images import ImageRule
from kvext.errors import InputError
from kvext.nn.layers.attention import Attention
from kvext.nn.layers.layer import FeedForward, Layer
from kvext.nn.names import USUAL_NAMES, TensorNames
from kvext.nn.rope import Rope
from kvext.nn.specs import KvCache, StateCache
from kvext.ops.quantized import Weight


@dataclass(frozen=True)
class Architecture:
    """The description of a model: its layers, and what comes before and after them."""

    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[Layer, ...]
    # What the config's top-level keys describe, from which a family derives its layers. These two
    # are never run. They give the model's fingerprint, and the rope that decides the regime.
    base_attention: Attention
    base_feed_forward: FeedForward
    norm_eps: float
    tied_head: bool
    # The family's names on the Hugging Face hub. Adapters use them, whatever the model's format.
    hub_names: TensorNames = USUAL_NAMES
    biased: frozenset[str] = frozenset()  # the keys of the matrices with a bias, or "head"
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm
    embedding_scale: float = 1.0
    scales_appended: bool = True  # whether `embedding_scale` also applies to appended embeddings
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0 means no soft cap
    unused_ids: tuple[int, ...] = ()  # their logits are set to the lowest float
    # If an image's positions have three parts: how many of the rope's pairs rotate by a token's row
    # in the grid, and how many by its column.
    grid_pairs: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if not self.kv_caches:
            raise InputError("the model has no attention layer with K/V, but kvext needs one")

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """The mixers that are attention, by their layers' indices."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, Attention)}

    @cached_property
    def kv_caches(self) -> dict[int, KvCache]:
        """The cache of each layer that keeps K/V. A window that no row can outgrow becomes 0."""
        return {
            index: cache if cache.window < self.context_length else cache._replace(window=0)
            for index, attention in self.attentions.items()
            if (cache := attention.cache)
        }

    @cached_property
    def rope(self) -> Rope:
        """The rope whose threshold decides a row's regime."""
        return self.base_attention.rope

    @cached_property
    def ropes(self) -> list[Rope]:
        """The model's distinct ropes, starting with `rope`, and then any scales of queries."""
        ropes = [each.rope for each in self.attentions.values()]
        scales = [each.query_scale for each in self.attentions.values() if each.query_scale]
        return list(dict.fromkeys([self.rope, *ropes, *scales]))

    @property
    def image_rule(self) -> ImageRule:
        is_bidirectional = any(each.sees_whole_images for each in self.attentions.values())
        return ImageRule(is_bidirectional, has_grid=self.grid_pairs is not None)

    def with_attention(self, change: Callable[[int, Attention], Attention]) -> "Architecture":
        """Return a copy in which each attention is replaced by `change(its layer's index, it)`."""
        layers = list(self.layers)
        for index, attention in self.attentions.items():
            layers[index] = replace(layers[index], mixer=change(index, attention))
        return replace(self, layers=tuple(layers))

    def check_compactable(self) -> None:
        """Raise an InputError if this model's rows cannot be compacted.

        The kernels count a window and sparse blocks in slots, and compaction renumbers those.
        """
        if any(isinstance(layer.mixer.cache, StateCache) for layer in self.layers):
            raise InputError("cannot compact: this model's recurrent state cannot forget a token")
        for index, cache in self.kv_caches.items():
            if self.attentions[index].rule.sparsity:
                raise InputError("cannot compact: this model's attention is block-sparse")
            if cache.window:
                raise InputError(
                    f"cannot compact: this model's attention has a window of {cache.window}"
                )


class Tensors(Protocol):
    """A checkpoint's tensors by name. Each is read when it is asked for."""

    def __contains__(self, name: object) -> bool: ...
    def __getitem__(self, name: str) -> Weight: ...


@dataclass(frozen=True)
class Checkpoint:
    """A model's architecture and stored weights, whichever format they came in."""

    family: str
    architecture: Architecture
    names: TensorNames  # the names under which `tensors` has the weights
    tensors: Tensors
