"""`KvextCache` for transformers models. Importing this registers `attn_implementation="kvext"`."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvext.checks import INT32_MAX, checked_type
from kvext.errors import InputError, import_extra
from kvext.integrations.paged_cache import PagedLayer, RowPages, pages_of, replace_pages, truncate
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

# What models hand to attention that has no effect on it, or whose effect is in the mask.
_INERT = {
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


def _stored(index: int) -> Any:
    """K or V as an attribute. What transformers assigns to it is copied into new pages."""

    def read(layer: "_Layer") -> Tensor | None:
        return pages_of(layer.paged)[index].used() if pages_of(layer.paged) else None

    def write(layer: "_Layer", value: Tensor | None) -> None:
        if value is None:
            layer.paged = PagedLayer()
        else:
            pages = list(pages_of(layer.paged) or (RowPages(value),) * 2)
            pages[index] = RowPages(value)
            pages[index].reserve(value.shape[2])
            pages[index].append(value, value.shape[2])
            replace_pages(layer.paged, tuple(pages))

    return property(read, write)


class _Layer(DynamicLayer):
    keys, values = _stored(0), _stored(1)

    def __init__(self, is_sliding: bool) -> None:
        self.paged = PagedLayer()
        self.is_sliding = is_sliding  # by which transformers finds the layer to size a mask from
        super().__init__()  # type: ignore[no-untyped-call]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self.paged.update(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.paged.seq_len

    def reset(self) -> None:
        """Older transformers would keep the entries, as zeros."""
        self.paged, self.is_initialized = PagedLayer(), False

    def crop(self, tokens_to_remove: int) -> None:
        """A positive count is a length to keep, as older transformers had it."""
        length, count = self.paged.seq_len, int(tokens_to_remove)
        truncate(self.paged, min(length, count) if count > 0 else max(0, length + count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for pages in pages_of(self.paged):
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
        slides: dict[type, bool] = {DynamicLayer: False, DynamicSlidingWindowLayer: True}
        self.layers = [
            _Layer(slides[kind]) if (kind := type(layer)) in slides else layer
            for layer in self.layers
        ]


def _mask(config: Any = None, **arguments: Any) -> Tensor | None:
    """SDPA's mask. Where it is one run of keys for each query, it carries those runs."""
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
        with torch.inference_mode(False):  # for a version, which shows any later change
            mask = mask.clone()
        vars(mask)["_kvext"] = mask._version, dense.Spans.between(starts, ends)
    return mask


def _spans(q: Tensor, k: Tensor, mask: Tensor | None) -> dense.Spans | None:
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
    for name in given & {"softcap", "s_aux"}:
        raise InputError(
            f"this model's attention has {name}, which neither kvext nor SDPA can express: "
            "load it with attn_implementation='eager'"
        )
    needs_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if (
        not (dropout or needs_backward or given - _INERT or torch.compiler.is_compiling())
        and dense.are_pages(key, value)
        and (spans := _spans(query, key, attention_mask))
    ):
        return dense.attend(query, key, value, spans, scaling).transpose(1, 2), None
    with sdpa.unplanned(query):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **options
        )


class CausalModel:
    """How `kvext.generate` calls a transformers model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        inner = next(
            (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), model
        )
        takes = inspect.signature(inner.forward).parameters
        names = [name for name in ("cache", "past_key_values") if name in takes]
        if not names or model.config.is_encoder_decoder or not inner.can_generate():
            raise InputError(f"model is a {type(inner).__name__}, not a causal model with a cache")
        self._cache_name, self._takes_positions = names[0], "position_ids" in takes
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        self.max_seq_len: int = next(filter(None, limits), INT32_MAX)
        rope = getattr(config, "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self.rope_threshold: int = (
            rope["original_max_position_embeddings"] if is_longrope else INT32_MAX
        )
        self.forget()

    def forget(self) -> None:
        self._cache, self._n_given = KvextCache(self._model.config), 0

    def __call__(self, tokens: Tensor) -> Tensor:
        options: dict[str, Any] = {self._cache_name: self._cache, **self._options}
        first, self._n_given = self._n_given, self._n_given + tokens.shape[1]
        # Models take positions from the cache's length, which a recurrent first layer leaves at 0.
        if self._takes_positions and self._cache.get_seq_length() != first:
            positions = torch.arange(first, self._n_given, device=tokens.device)
            options["position_ids"] = positions.expand_as(tokens)
        result = self._model(tokens, use_cache=True, **options)
        logits: Tensor = result.logits[:, -1]
        return logits


transformers.AttentionInterface.register("kvext", _attention)
transformers.AttentionMaskInterface.register("kvext", _mask)
