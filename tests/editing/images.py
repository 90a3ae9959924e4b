"""Random images, and the logits of a row that has some, from one cache-free transformers pass."""

import contextlib
import functools
import hashlib
from typing import NamedTuple

import torch
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.qwen3_5 import modeling_qwen3_5

from kvext.cache.images import ImageTokens
from kvext.generator import append_with_images
from tests.checkpoints import PAD, random_tokens, tiny, variant

_QWEN_ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
_CHANGES = {
    "gemma4": {"use_bidirectional_attention": "vision"},
    # Of its 8 pairs, one that would take a column is left over, and keeps the image's start.
    "qwen3_5": {"rope_parameters": _QWEN_ROPE | {"mrope_section": [4, 3, 1]}},
}
KINDS = ["phi3_narrow", "gemma3", "gemma4", "qwen3_5"]  # one for each way to treat an image


@functools.cache
def seeing(name):
    return variant(name, _CHANGES[name]) if name in _CHANGES else tiny(name)


@functools.cache
def random_image(n_rows, n_columns, seed=0, hidden_size=48):
    random = torch.Generator().manual_seed(seed)
    vectors = torch.randn(n_rows * n_columns, hidden_size, generator=random)
    digest = hashlib.sha256(vectors.numpy().tobytes()).digest()
    return ImageTokens(digest, vectors, (n_rows, n_columns))


class Cell(NamedTuple):
    """Stands in a list of tokens for one token of an image."""

    image: ImageTokens
    index: int
    placeholder: int


def cells(image, placeholder=-1):
    return [Cell(image, index, placeholder) for index in range(len(image.vectors))]


def question(image, n_before=5, n_after=6, seed=0):
    return random_tokens(n_before) + cells(image) + random_tokens(n_after, seed + 1)


def visible(tokens):
    return [token.placeholder if isinstance(token, Cell) else token for token in tokens]


def images_in(tokens):
    """Return each image that starts in the tokens, with the index at which it does."""
    found = enumerate(tokens)
    return tuple((i, each.image) for i, each in found if isinstance(each, Cell) and not each.index)


def append(generator, tokens, row=None):
    append_with_images(generator, visible(tokens), images_in(tokens), row)


@torch.no_grad()
def all_logits(checkpoint, tokens):
    """The masks and the grid's positions come from the functions that transformers' models call."""
    reference = checkpoint.reference
    model = reference.model
    ids = torch.tensor([[PAD if isinstance(token, Cell) else token for token in tokens]])
    embeddings = model.embed_tokens(ids)
    blocks = torch.full_like(ids, -1)
    for index, token in enumerate(tokens):
        if isinstance(token, Cell):
            embeddings[0, index] = token.image.vectors[token.index]
            blocks[0, index] = index - token.index
    config = reference.config
    more = {}
    if config.model_type == "gemma3_text":
        more["attention_mask"] = _masks(modeling_gemma3, config, embeddings, blocks)
    elif getattr(config, "use_bidirectional_attention", None) == "vision":
        more["attention_mask"] = _masks(modeling_gemma4, config, embeddings, blocks)
    if getattr(config, "hidden_size_per_layer_input", 0):
        more["per_layer_inputs"] = model.get_per_layer_inputs(ids, None)
    if config.model_type.startswith("qwen3_5"):
        more["position_ids"] = _positions(tokens)
    return reference(inputs_embeds=embeddings, use_cache=False, **more).logits[0].numpy()


def logits(checkpoint, tokens):
    return all_logits(checkpoint, tokens)[-1]


def _masks(modeling, config, embeddings, blocks):
    """transformers builds them with vmap, whose tensors the pretend GPU's mode cannot read."""
    has_mode = torch.overrides._get_current_function_mode() is not None
    with torch.overrides._pop_mode_temporarily() if has_mode else contextlib.nullcontext():
        return modeling.create_masks_for_vision_model(config, embeddings, None, None, None, blocks)


def _positions(tokens):
    """Return [3, 1, n_tokens]. Each text token and each image goes on from the largest so far."""
    in_grid = functools.partial(modeling_qwen3_5.Qwen3_5Model.get_vision_position_ids, None)
    positions = []
    following = 0
    for token in tokens:
        if not isinstance(token, Cell):
            positions.append([following] * 3)
        else:
            if token.index == 0:
                grid = in_grid(following, torch.tensor([1, *token.image.grid])).T.tolist()
            positions.append(grid[token.index])
        following = max(following, max(positions[-1]) + 1)
    return torch.tensor(positions).T[:, None]
