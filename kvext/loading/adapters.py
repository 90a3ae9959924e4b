"""Reads a LoRA adapter as peft saves one, and lays it out for the decoder."""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.loading.source import Source
from kvext.nn.adapter import Adapter, LowRank, Place, Up
from kvext.nn.architecture import Architecture, Tensors
from kvext.ops.backend import Backend
from kvext.ops.blocks import Role
from kvext.settings import Settings

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OTHER_KINDS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens", "arrow_config"),
)
# Peft changes the base model's weights when it loads an adapter that was started in these ways.
_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PART = re.compile(
    r"base_model\.model\.(.+)\.(?:lora_(?:embedding_)?([AB])(?:\.weight)?|base_layer\.weight)"
)
_MULTIMODAL = re.compile(r"^(model\.(language|text)_model|language_model\.model)\.")
_MODULE = re.compile(r"(?:model\.layers|transformer\.h)\.(\d{1,9})\.(.+)")


class _Target(NamedTuple):
    place: Place
    n_inputs: int
    outputs: slice  # that this module has, of the decoder's matrix
    n_outputs: int


def _target(arch: Architecture, module: str) -> _Target | None:
    hidden, vocab, module = arch.hidden_size, arch.vocab_size, _MULTIMODAL.sub("model.", module)
    if module in ("lm_head", "language_model.lm_head"):
        return _Target((-1, "head"), hidden, slice(0, vocab), vocab)
    if module in ("model.embed_tokens", "transformer.wte"):
        return _Target((-1, "embedding"), vocab, slice(0, hidden), hidden)
    if not (match := _MODULE.fullmatch(module)) or (index := int(match[1])) >= arch.n_layers:
        return None
    kind, sizes = arch.layers[index], arch.input_sizes(index)
    # For each matrix: its inputs, its parts' sizes, the names of all of it, and those of each part.
    matrices: dict[str, tuple[int, list[int], str, list[str]]] = {}
    if kind.recurrent:
        parts = [f"linear_attn.in_proj_{x}" for x in ("qkv", "z", "b", "a")]
        matrices["qkv"] = hidden, sizes, "conv.in_proj", parts
        outs = "conv.out_proj linear_attn.out_proj"
    else:
        parts = [f"self_attn.{x}_proj" for x in ("q" if kind.has_keys_as_values else "qkv")]
        matrices["qkv"] = hidden, sizes, "self_attn.qkv_proj attn.c_attn", parts
        outs = "self_attn.o_proj self_attn.out_proj attn.c_proj"
    matrices["attention_out"] = arch.mixed_size(index), [hidden], outs, []
    if not (kind.has_experts or arch.layout.interleaved_gates):
        parts = ["mlp.gate_proj feed_forward.w1", "mlp.up_proj feed_forward.w3"]
        matrices["up"] = hidden, arch.up_sizes(kind.mlp_size), "mlp.gate_up_proj mlp.c_fc", parts
        matrices["down"] = kind.mlp_size, [hidden], "mlp.down_proj mlp.c_proj feed_forward.w2", []
    for role, (n_inputs, sizes, whole, parts) in matrices.items():
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for names, span in [(whole, (0, sum(sizes))), *zip(parts, edges, strict=False)]:
            if match[2] in names.split():
                return _Target((index, role), n_inputs, slice(*span), sum(sizes))
    return None


def has_adapter(source: Source) -> bool:
    return source.has(_CONFIG)


def read_adapter(
    source: Source, arch: Architecture, backend: Backend, base: Callable[[], Tensors]
) -> Adapter:
    """`base` opens the model's own tensors, for an adapter that holds copies of some."""
    config = _checked_config(source)
    digest = hashlib.sha256()
    stacks: dict[Place, list[tuple[Tensor, Tensor, _Target]]] = defaultdict(list)
    for module, pair in sorted(_pairs(source, base).items()):
        if (target := _target(arch, module)) is None:
            raise InputError(
                f"{source.name} adapts {module:.200}, which kvext cannot adapt in this model"
            )
        n_own = target.outputs.stop - target.outputs.start
        a, b = (pair.get(half, torch.empty(0)).float() for half in "AB")
        if not len(a) or (a.shape, b.shape) != ((len(a), target.n_inputs), (n_own, len(a))):
            raise InputError(
                f"{source.name} is not for this model: {module} has shapes {list(a.shape)} and "
                f"{list(b.shape)}, but must have [rank, {target.n_inputs}] and [{n_own}, rank]"
            )
        stacks[target.place].append((a, b * (scale := _scale(config, module, len(a))), target))
        digest.update(f"{module} {scale:.6g}".encode() + a.numpy().tobytes() + b.numpy().tobytes())
    if not stacks:
        raise InputError(f"{_WEIGHTS} in {source.name} holds no LoRA weights")

    parts = {place: _low_rank(arch, backend, modules) for place, modules in stacks.items()}
    return Adapter(parts, digest.hexdigest())


def _low_rank(
    arch: Architecture, backend: Backend, modules: list[tuple[Tensor, Tensor, _Target]]
) -> LowRank:
    down, rank, pieces = torch.cat([a for a, _, _ in modules]), 0, []
    for a, b, target in modules:
        pieces.append((b, slice(rank, rank := rank + len(a)), target.outputs))
    if target.place[1] == "embedding":
        down = down.T * arch.embedding_scale
    if not backend.is_host:  # on a GPU, another launch costs more than reading zeros
        whole = down.new_zeros(target.n_outputs, rank)
        for b, ranks, outputs in pieces:
            whole[outputs, ranks] = b
        pieces = [(whole, slice(None), slice(None))]
    ups = [
        Up(backend.matrix(b, None, Role.ADAPTER), ranks, outputs) for b, ranks, outputs in pieces
    ]
    return LowRank(backend.matrix(down, None, Role.ADAPTER), ups, rank)


def _checked_config(source: Source) -> Settings:
    config = source.settings(_CONFIG)
    if (kind := config.text("peft_type")) != "LORA":
        raise config.error(f"peft_type is {kind:.40}, but kvext runs only LORA")
    way_out = "which kvext cannot run: merge the adapter into its model with peft"
    for key in _OTHER_KINDS:
        if config.values.get(key):
            raise config.error(f"it sets {key}, {way_out}")
    if (bias := config.text("bias", "none")) != "none":
        raise config.error(f"bias is {bias!r:.40}, {way_out}")
    if (start := str(config.values.get("init_lora_weights"))).lower().startswith(_CHANGING_STARTS):
        raise config.error(f"init_lora_weights is {start!r:.40}, {way_out}")
    return config


def _pairs(source: Source, base: Callable[[], Tensors]) -> dict[str, dict[str, Tensor]]:
    """By module: its A and its B."""
    if not source.has(_WEIGHTS):
        raise InputError(f"{source.name} has no {_WEIGHTS}: kvext reads no pickled weights")
    try:
        tensors = safetensors.torch.load_file(source.file(_WEIGHTS))
    except safetensors.SafetensorError as error:
        raise source.damaged(_WEIGHTS, error) from error
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        whole = re.fullmatch(r"base_model\.model\.(.+)\.weight", name)
        if (match := _PART.fullmatch(name)) and match[2]:
            pairs[match[1]][match[2]] = tensor
        elif not ((found := match or whole) and _is_copy(base(), found[1], tensor)):
            raise InputError(
                f"{source.name} holds {name:.200}, which is neither LoRA's nor the model's own: "
                "merge the adapter into its model with peft"
            )
    return pairs


def _is_copy(base: Tensors, module: str, tensor: Tensor) -> bool:
    """Peft saves a table whole if it is adapted. A tied head is stored as the embedding."""
    tables = ["model.embed_tokens", "transformer.wte", "wte"] * (
        module in ("lm_head", "transformer.wte")
    )
    name = next((name for m in (module, *tables) if (name := f"{m}.weight") in base), None)
    return (
        name is not None
        and isinstance(own := base[name], Tensor)
        and torch.equal(own.float(), tensor.float())
    )


def _scale(config: Settings, module: str, rank: int) -> float:
    patterns, alpha = config.section("alpha_pattern"), config.number("lora_alpha", 8, low=-math.inf)
    try:
        key = next(
            (key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None
        )
    except re.error as error:
        raise patterns.error(f"a key is no valid pattern: {error}") from error
    alpha = alpha if key is None else patterns.number(key, low=-math.inf)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
