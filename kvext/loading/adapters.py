"""Reads a LoRA adapter as peft saves one, and lays it out for the decoder."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.loading.encoder_tensors import EncoderTensors, encoder_name
from kvext.loading.source import Source
from kvext.nn.adapter import EMBEDDING, HEAD, Adapter, LowRank, MatrixId, Up
from kvext.nn.architecture import Architecture, Tensors
from kvext.nn.names import FUSED_NAMES, USUAL_NAMES, TensorNames
from kvext.nn.specs import MatrixSpec
from kvext.ops.backend import Backend
from kvext.ops.blocks import Role
from kvext.settings import Settings

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OTHER_KINDS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens", "arrow_config"),
)
# Peft changes the base model's weights when it loads an adapter that was initialised in these ways.
_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
# The name of a module's A or B, which are its two halves, or else of the module's own weight.
_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+?)\."
    r"(?:lora_(?:embedding_)?(?P<half>[AB])(?:\.weight)?|(?:base_layer\.)?weight)"
)
_MULTIMODAL = re.compile(r"^(model\.(language|text)_model|language_model\.model)\.")
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")  # which no input ever reaches


class _Target(NamedTuple):
    """Where a module of the original model lies within one of the decoder's matrices."""

    matrix_id: MatrixId
    n_inputs: int
    n_outputs: int  # of the whole matrix
    outputs: slice  # the module's own


class _Update(NamedTuple):
    """LoRA's two matrices for one module."""

    a: Tensor  # [rank, n_inputs]
    b: Tensor  # [the module's outputs, rank], already scaled
    target: _Target


def _targets(arch: Architecture) -> dict[str, _Target]:
    """Return the modules that can be adapted, by their names in transformers."""
    hidden_size = arch.hidden_size
    vocab_size = arch.vocab_size
    own = arch.hub_names
    head = _Target(HEAD, hidden_size, vocab_size, slice(0, vocab_size))
    embedding = _Target(EMBEDDING, vocab_size, hidden_size, slice(0, hidden_size))
    targets = {own.head: head, f"language_model.{own.head}": head}
    targets[own.optional_prefix + own.embedding] = embedding
    # An export does not say whether its original had q, k and v as one module, so both forms fit.
    for names in USUAL_NAMES, FUSED_NAMES, own:
        for index, key, spec in _adaptable_matrices(arch, names):
            first = 0
            for name, size in spec.tensors:
                # Where one tensor serves as both K and V, no single part stands for it.
                if spec.names.count(name) == 1:
                    outputs = slice(first, first + size)
                    module = names.optional_prefix + name.format(layer=index)
                    targets[module] = _Target((index, key), spec.n_inputs, sum(spec.parts), outputs)
                first += size
    return targets


def _adaptable_matrices(
    arch: Architecture, names: TensorNames
) -> Iterator[tuple[int, str, MatrixSpec]]:
    """Yield the layer's index, the key and the spec of each matrix that can be adapted.

    That leaves out routers, the experts that they choose, and a mixer or a feed-forward whose
    outputs are reordered.
    """
    for index, layer in enumerate(arch.layers):
        for part in layer.mixer, layer.feed_forward:
            specs = part.declare(names, arch.hidden_size).items()
            matrices = {key: spec for key, spec in specs if isinstance(spec, MatrixSpec)}
            if any(spec.reorder for spec in matrices.values()):
                continue
            for key, spec in matrices.items():
                if not spec.n_experts and spec.role is not Role.ROUTER:
                    yield index, key, spec


def has_adapter(source: Source) -> bool:
    return source.has(_CONFIG)


def read_adapter(
    source: Source,
    arch: Architecture,
    backend: Backend,
    base: Callable[[], Tensors],
    encoder: Callable[[], EncoderTensors] | None,
) -> Adapter:
    """Read the adapter in `source`, and check it against the model.

    `base` opens the model's own tensors, for an adapter that holds copies of some of them.
    `encoder` opens those of its image encoder, if it has one.
    """
    config = _checked_config(source)
    targets = _targets(arch)
    digest = hashlib.sha256()
    updates: dict[MatrixId, list[_Update]] = defaultdict(list)
    encoder_digest = hashlib.sha256()
    encoder_parts = {}
    for module, pair in sorted(_pairs(source, base).items()):
        if _AUDIO.match(module):
            continue
        target = targets.get(_MULTIMODAL.sub("model.", module))
        in_encoder = encoder_name(f"{module}.weight") or ""
        if target:
            n_own = target.outputs.stop - target.outputs.start
            n_inputs = target.n_inputs
        elif in_encoder and encoder and _is_linear(encoder(), in_encoder):
            n_own, n_inputs = encoder()[in_encoder].shape
        else:
            raise InputError(
                f"{source.name} adapts {module:.200}, which kvext cannot adapt in this model"
            )
        a, b = (pair.get(half, torch.empty(0)).float() for half in "AB")
        if not len(a) or (a.shape, b.shape) != ((len(a), n_inputs), (n_own, len(a))):
            raise InputError(
                f"{source.name} is not for this model: {module} has shapes {list(a.shape)} and "
                f"{list(b.shape)}, but must have [rank, {n_inputs}] and [{n_own}, rank]"
            )
        scale = _scale(config, module, len(a))
        content = f"{module} {scale:.6g}".encode() + a.numpy().tobytes() + b.numpy().tobytes()
        digest.update(content)
        if target:
            updates[target.matrix_id].append(_Update(a, b * scale, target))
        else:
            encoder_parts[in_encoder] = a.clone(), b * scale  # `a` may be a view of the file.
            encoder_digest.update(content)
    if not (updates or encoder_parts):
        raise InputError(f"{_WEIGHTS} in {source.name} holds no LoRA weights")
    parts = {matrix_id: _low_rank(arch, backend, own) for matrix_id, own in updates.items()}
    encoder_fingerprint = encoder_digest.hexdigest() if encoder_parts else ""
    return Adapter(parts, digest.hexdigest(), encoder_parts, encoder_fingerprint)


def _is_linear(tensors: EncoderTensors, name: str) -> bool:
    """Return whether an encoder's weight is a linear layer's, not a convolution's or a table."""
    is_table = name.endswith(("position_embedding.weight", "pos_embed.weight", "wte.weight"))
    return name in tensors and not is_table and tensors[name].ndim == 2


def _low_rank(arch: Architecture, backend: Backend, updates: list[_Update]) -> LowRank:
    """Join the updates of the modules that make up one matrix."""
    down = torch.cat([update.a for update in updates])
    pieces = []
    rank = 0
    for a, b, target in updates:
        pieces.append((b, slice(rank, rank + len(a)), target.outputs))
        rank += len(a)
    matrix_id, _, n_outputs, _ = updates[0].target
    if matrix_id == EMBEDDING:
        down = down.T * arch.embedding_scale
    if not backend.is_host:  # on a GPU, another launch costs more than reading zeros
        whole = down.new_zeros(n_outputs, rank)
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
    init = str(config.values.get("init_lora_weights"))
    if init.lower().startswith(_CHANGING_INITS):
        raise config.error(f"init_lora_weights is {init!r:.40}, {way_out}")
    return config


def _pairs(source: Source, base: Callable[[], Tensors]) -> dict[str, dict[str, Tensor]]:
    """Return each adapted module's matrices, under the keys "A" and "B"."""
    if not source.has(_WEIGHTS):
        raise InputError(f"{source.name} has no {_WEIGHTS}: kvext reads no pickled weights")
    try:
        tensors = safetensors.torch.load_file(source.file(_WEIGHTS))
    except safetensors.SafetensorError as error:
        raise source.damaged(_WEIGHTS, error) from error
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = _TENSOR.fullmatch(name)
        if match and match["half"]:
            pairs[match["module"]][match["half"]] = tensor
        elif not (match and _is_copy(base(), match["module"], tensor)):
            raise InputError(
                f"{source.name} holds {name:.200}, which is neither LoRA's nor the model's own: "
                "merge the adapter into its model with peft"
            )
    return pairs


def _is_copy(base: Tensors, module: str, tensor: Tensor) -> bool:
    """Return whether the tensor equals the model's own. Peft saves an adapted table whole."""
    names = [f"{module}.weight"]
    if module in ("lm_head", "transformer.wte"):  # a tied head is stored as the embedding
        names += ["model.embed_tokens.weight", "transformer.wte.weight", "wte.weight"]
    own = next((base[name] for name in names if name in base), None)
    return isinstance(own, Tensor) and torch.equal(own.float(), tensor.float())


def _scale(config: Settings, module: str, rank: int) -> float:
    patterns = config.section("alpha_pattern")
    alpha = config.number("lora_alpha", 8, low=-math.inf)
    try:
        for key in patterns.values:
            if re.fullmatch(rf"(.*\.)?({key})", module):
                alpha = patterns.number(key, low=-math.inf)
                break
    except re.error as error:
        raise patterns.error(f"a key is no valid pattern: {error}") from error
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
