"""`KvextCache` for transformers models. Importing this registers `attn_implementation="kvext"`."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvext.checks import INT32_MAX, checked_type
from kvext.errors import InputError, import_extra
from kvext.integrations.paged_cache import PagedLayer
from kvext.ops import dense, sdpa

if not TYPE_CHECKING:
    _found = import_extra("transformers", "transformers").__version__
    if int(_found.partition(".")[0]) < 5:
        raise ImportError(f"this needs transformers 5 or later, but {_found} is installed")

import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

__all__ = ["KvextCache"]

# Models pass these to attention, but they have no effect on it, or their effect is in the mask.
_IGNORED_OPTIONS = {
    "cache_position",
    "is_causal",
    "logits_to_keep",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


def _entries_property(index: int) -> Any:
    """Return a property for K (0) or V (1). What is assigned to it is copied into new pages."""

    def read(layer: "_Layer") -> Tensor | None:
        pages = layer.paged.storage.pages
        return pages[index].used() if pages else None

    def write(layer: "_Layer", value: Tensor | None) -> None:
        if value is None:
            layer.paged = PagedLayer()
        else:
            layer.paged.storage.replace(index, value)

    return property(read, write)


class _Layer(DynamicLayer):
    """Gives a `PagedLayer` the interface of a layer of transformers' DynamicCache."""

    keys = _entries_property(0)
    values = _entries_property(1)

    def __init__(self, is_sliding: bool) -> None:
        self.paged = PagedLayer()
        self.is_sliding = is_sliding  # transformers sizes each kind of mask from such a layer
        super().__init__()  # type: ignore[no-untyped-call]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype = key_states.dtype
        self.device = key_states.device
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self.paged.update(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.paged.seq_len

    def reset(self) -> None:
        """Drop all entries. In older transformers, the base class would keep them as zeros."""
        self.paged = PagedLayer()
        self.is_initialized = False

    def crop(self, tokens_to_remove: int) -> None:
        """Drop that many tokens if the count is negative. A positive one is a length to keep.

        Older transformers passes the second kind.
        """
        length = self.paged.seq_len
        count = int(tokens_to_remove)
        self.paged.storage.truncate(min(length, count) if count > 0 else max(0, length + count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for pages in self.paged.storage.pages:
            used = pages.used()
            if len(beam_idx) != len(used):
                self.batch_select_indices(beam_idx)
                return
            sources = beam_idx.to(used.device)
            [rows] = torch.where(sources != torch.arange(len(used), device=used.device))
            used[rows] = used[sources[rows]]


class KvextCache(transformers.DynamicCache):
    """A cache that grows without copying. Windowed layers keep every token, so it can be edited."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        checked_type("config", config, transformers.PreTrainedConfig, "a model's config")
        super().__init__(config=config)
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = _Layer(is_sliding=type(layer) is DynamicSlidingWindowLayer)


def _mask(config: Any = None, **arguments: Any) -> Tensor | None:
    """Return SDPA's mask. If each query sees one unbroken span of keys, attach the spans to it."""
    kind: Any = transformers.MODEL_MAPPING.get(type(config), None)
    if not (getattr(kind, "_supports_sdpa", False) and kind._supports_attention_backend):
        # Such a model may attend by itself, and add the mask to its scores.
        return eager_mask(config=config, **arguments)
    mask = sdpa_mask(config=config, **arguments)
    if mask is None or mask.shape[2] > dense.MOST_DECODE_TOKENS or torch.compiler.is_compiling():
        return mask
    seen = mask[:, 0]
    starts = seen.byte().argmax(2).int()
    ends = starts + seen.sum(2, dtype=torch.int32)
    keys = torch.arange(seen.shape[2], device=seen.device)
    if torch.equal(seen, (starts[..., None] <= keys) & (keys < ends[..., None])):
        # Outside inference mode a tensor has a version counter, which shows any later change.
        with torch.inference_mode(False):
            mask = mask.clone()
        vars(mask)["_kvext"] = mask._version, dense.Spans.between(starts, ends)
    return mask


def _spans(q: Tensor, k: Tensor, mask: Tensor | None) -> dense.Spans | None:
    """Return the keys that each query sees, or None if only SDPA can apply this mask."""
    batch, _, n_queries, _ = q.shape
    if mask is None:
        return dense.Spans.causal(batch, 1, k.shape[2], q.device) if n_queries == 1 else None
    version, spans = getattr(mask, "_kvext", (None, None))
    fits = spans and mask.shape == (batch, 1, n_queries, k.shape[2]) and mask.device == q.device
    return spans if fits and version == mask._version else None


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    given = {name for name, option in options.items() if option is not None and option is not False}
    if unsupported := given & {"softcap", "s_aux"}:
        raise InputError(
            f"this model's attention has {min(unsupported)}, "
            "which neither kvext nor SDPA can express: "
            "load it with attn_implementation='eager'"
        )
    needs_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    needs_sdpa = dropout or needs_backward or given - _IGNORED_OPTIONS
    if not (needs_sdpa or torch.compiler.is_compiling()) and dense.are_pages(key, value):
        spans = _spans(query, key, attention_mask)
        if spans:
            return dense.attend(query, key, value, spans, scaling).transpose(1, 2), None
    return sdpa.without_cudnn(
        query,
        lambda: sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **options
        ),
    )


class CausalModel:
    """Runs a transformers model with a `KvextCache`, for `kvext.generate`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        inner = next(
            (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), model
        )
        parameters = inspect.signature(inner.forward).parameters
        names = [name for name in ("cache", "past_key_values") if name in parameters]
        if not names or model.config.is_encoder_decoder or not inner.can_generate():
            raise InputError(f"model is a {type(inner).__name__}, not a causal model with a cache")
        self._cache_name = names[0]
        self._takes_positions = "position_ids" in parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        self.max_seq_len: int = next(filter(None, limits), INT32_MAX)
        rope = getattr(config, "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self.rope_threshold: int = (
            rope["original_max_position_embeddings"] if is_longrope else INT32_MAX
        )
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache = KvextCache(self._model.config)
        self._n_cached = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        options: dict[str, Any] = {self._cache_name: self._cache, **self._options}
        first = self._n_cached
        self._n_cached += tokens.shape[1]
        # Models take positions from the cache's length, which a recurrent first layer leaves at 0.
        if self._takes_positions and self._cache.get_seq_length() != first:
            positions = torch.arange(first, self._n_cached, device=tokens.device)
            options["position_ids"] = positions.expand_as(tokens)
        result = self._model(tokens, use_cache=True, **options)
        logits: Tensor = result.logits[:, -1]
        return logits


transformers.AttentionInterface.register("kvext", _attention)
transformers.AttentionMaskInterface.register("kvext", _mask)
