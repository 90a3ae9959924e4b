"""Phi-3-vision's and Phi-3.5-vision's tiling and projection, around transformers' CLIP.

The image is scaled and padded to a grid of tiles. CLIP encodes each tile, and a small view of the
whole. Each square of four patches becomes one token, and a separator ends each row of tokens.
"""

import math
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from kvext.checks import ceil_div
from kvext.settings import Settings
from kvext.text.image_syntax import ImageLayout
from kvext.vision.pixels import Pixels

_TILE = 336  # pixels on a side
_PATCH = 14
_SIDE = _TILE // _PATCH // 2  # tokens on a tile's side
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
# The config names CLIP ViT-L/14, and gives only its width. These are that model's other sizes.
_N_CLIP_LAYERS = 24
_CLIP_HEAD_DIM = 64
_CLIP_MLP_RATIO = 4


class Phi3Vision:
    """Phi-3-vision: one span, of the tiles, a separator and the view of the whole image."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        self._n_tiles = settings.size("num_crops", 1, high=256)
        self._mean = _channels(settings, "image_mean", _CLIP_MEAN)
        self._std = _channels(settings, "image_std", _CLIP_STD)
        _check_is_published_form(config.section("embd_layer"))
        self._embedding = _Embedding(config.section("img_processor"), config.size("hidden_size"))
        self.module: nn.Module = nn.ModuleDict({"vision_embed_tokens": self._embedding})

    def pixels(self, image: Any) -> Pixels:
        canvas = _scaled_and_padded(image, self._n_tiles)
        n_rows = canvas.height // _TILE
        n_columns = canvas.width // _TILE
        normalised = (np.asarray(canvas, np.float32) / 255 - self._mean) / self._std
        whole = torch.from_numpy(normalised).permute(2, 0, 1)  # [3, height, width]
        small = nn.functional.interpolate(whole[None], (_TILE, _TILE), mode="bicubic")
        tiles = whole.reshape(3, n_rows, _TILE, n_columns, _TILE).permute(1, 3, 0, 2, 4)
        # Unused tiles are zero, so that the tensors of several images can be joined.
        values = whole.new_zeros(1, 1 + self._n_tiles, 3, _TILE, _TILE)
        values[0, : 1 + n_rows * n_columns] = torch.cat([small, tiles.flatten(0, 1)])

        size = _n_tokens(n_rows, n_columns) + 1 + _n_tokens(1, 1)
        tensors = {
            "pixel_values": values,
            "image_sizes": torch.tensor([[canvas.height, canvas.width]]),
            "num_image_tokens": torch.tensor([[size]]),
        }
        return Pixels(tensors, ImageLayout("", (size,)))

    def vectors(self, tensors: dict[str, Tensor]) -> Tensor:
        height, width = tensors["image_sizes"][0].tolist()
        return self._embedding.vectors(tensors["pixel_values"][0], height // _TILE, width // _TILE)


class _Embedding(nn.Module):
    """Holds the weights that a checkpoint has under `vision_embed_tokens`."""

    def __init__(self, settings: Settings, hidden_size: int) -> None:
        super().__init__()
        settings.choice("type_feature", "patch", {"patch": None})
        width = settings.size("image_dim_out", 1024)
        # The features are those after one of the layers. Any later layers are not loaded.
        last = settings.size("layer_idx", -2, low=-_N_CLIP_LAYERS, high=-1)
        sizes: dict[str, Any] = {
            "hidden_size": width,
            "intermediate_size": _CLIP_MLP_RATIO * width,
            "num_attention_heads": ceil_div(width, _CLIP_HEAD_DIM),
            "num_hidden_layers": _N_CLIP_LAYERS + 1 + last,
        }
        clip = transformers.CLIPVisionConfig(image_size=_TILE, patch_size=_PATCH, **sizes)
        self.img_processor = transformers.CLIPVisionModel(clip)
        self.sub_GN = nn.Parameter(torch.empty(1, 1, 1, 4 * width))  # ends each row of tokens
        self.glb_GN = nn.Parameter(torch.empty(1, 1, 4 * width))  # follows the tiles
        self.img_projection = nn.Sequential(
            nn.Linear(4 * width, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size)
        )

    def vectors(self, crops: Tensor, n_rows: int, n_columns: int) -> Tensor:
        """Encode the small view, which is `crops[0]`, and the tiles that follow it."""
        used = crops[: 1 + n_rows * n_columns]
        # One crop at a time takes a small part of the memory. CLIP's first token is no patch.
        patches = torch.cat(
            [self.img_processor(crop).last_hidden_state[:, 1:] for crop in used.split(1)]
        )
        tiles = self._in_rows(patches[1:], n_rows, n_columns)
        joined = torch.cat([tiles, self.glb_GN[0], self._in_rows(patches[:1], 1, 1)])
        vectors: Tensor = self.img_projection(joined)
        return vectors

    def _in_rows(self, patches: Tensor, n_rows: int, n_columns: int) -> Tensor:
        """Turn [n_tiles, n_patches, width] into the whole grid's tokens, row by row."""
        squares = patches.reshape(n_rows, n_columns, _SIDE, 2, _SIDE, 2, -1)
        # The new axes are: tile row, token row, tile column, token column, and the token's square.
        grid = squares.permute(0, 2, 1, 4, 3, 5, 6).reshape(n_rows * _SIDE, n_columns * _SIDE, -1)
        separators = self.sub_GN[0].expand(len(grid), 1, -1)
        return torch.cat([grid, separators], dim=1).flatten(0, 1)


def _n_tokens(n_rows: int, n_columns: int) -> int:
    return n_rows * _SIDE * (n_columns * _SIDE + 1)


def _scaled_and_padded(image: Image.Image, most_tiles: int) -> Image.Image:
    """Give the long side as many tiles as it can have, and pad the short side with white."""
    if image.width < image.height:
        wide = _scaled_and_padded(image.transpose(Image.Transpose.TRANSPOSE), most_tiles)
        return wide.transpose(Image.Transpose.TRANSPOSE)
    ratio = image.width / image.height
    n_columns = max(n for n in range(1, most_tiles + 1) if n * math.ceil(n / ratio) <= most_tiles)
    width = n_columns * _TILE
    height = int(width / ratio)
    canvas = Image.new("RGB", (width, ceil_div(height, _TILE) * _TILE), "white")
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    canvas.paste(scaled, (0, (canvas.height - height) // 2))
    return canvas


def _channels(settings: Settings, key: str, default: list[float]) -> Any:
    return np.array(settings.numbers(key, 3) if key in settings else default, np.float32)


def _check_is_published_form(layer: Settings) -> None:
    layer.choice("hd_transform_order", "glb_sub", {"sub_glb": None})
    layer.choice("projection_cls", "linear", {"mlp": None})
    for key in "use_hd_transform", "with_learnable_separator":
        if not layer.flag(key, False):
            raise layer.error(f"{key} is false, but kvext implements only the published form")
