"""The families whose image processors and encoders come from transformers.

Each uses the image processor that is written on Pillow, which needs no torchvision. A family's
whole processor does need that, for videos, so the text around an image is written here.
"""

from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn

from kvext.settings import Settings
from kvext.text.image_syntax import ImageLayout
from kvext.vision.pixels import Pixels

# These keys of a config could make transformers fetch code, change torch's default dtype for every
# thread, or build an audio encoder.
_IGNORED_KEYS = (
    *("auto_map", "attn_implementation", "_attn_implementation", "quantization_config"),
    *("dtype", "torch_dtype", "audio_config"),
)
_GEMMA3_IMAGE = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"


class Family(Protocol):
    """Turns an image into vectors, as one family of models does."""

    module: nn.Module  # all that has weights, under the names that they have in the checkpoint

    def pixels(self, image: Any) -> Pixels:
        """Scale and cut a PIL image in RGB, and say what takes the place of its tag."""

    def vectors(self, tensors: dict[str, Tensor]) -> Tensor:
        """Return the vectors of all the image's spans, [n, hidden_size]."""


class _FromTransformers:
    """Holds transformers' image processor, and its model without the language model."""

    def __init__(self, config: Settings, settings: Settings, processor_class: str) -> None:
        self.config = transformers.AutoConfig.for_model(**without_ignored_keys(config.values))
        # A language model's layers may look for kernels on the hub as they are built.
        self.config.text_config.num_hidden_layers = 0
        self.config.text_config.hidden_size_per_layer_input = 0
        self.module: Any = transformers.AutoModel.from_config(self.config, trust_remote_code=False)
        for name in "language_model", "text_model":
            setattr(self.module, name, None)
        self.processor = getattr(transformers, processor_class).from_dict(settings.values)

    def processed(self, image: Any, **options: Any) -> Any:
        return self.processor([image], return_tensors="pt", **options)

    def features(self, **tensors: Tensor) -> Tensor:
        features: Tensor = self.module.get_image_features(**tensors, return_dict=True).pooler_output
        return features[0]

    def vectors(self, tensors: dict[str, Tensor]) -> Tensor:
        return self.features(**tensors)


class SmolVlm(_FromTransformers):
    """SmolVLM and Idefics 3: a span for each tile, row by row, and one for the whole image."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        is_idefics = config.text("model_type") == "idefics3"
        name = "Idefics3ImageProcessorPil" if is_idefics else "SmolVLMImageProcessorPil"
        super().__init__(config, settings, name)

    def pixels(self, image: Any) -> Pixels:
        found = self.processed(image, return_row_col_info=True)
        text = ""
        for row in range(1, int(found["rows"][0][0]) + 1):
            for column in range(1, int(found["cols"][0][0]) + 1):
                text += f"<fake_token_around_image><row_{row}_col_{column}><image>"
            text += "\n"
        if text:
            text += "\n"
        text += "<fake_token_around_image><global-img><image><fake_token_around_image>"
        # All tiles of one image have the same size, so the processor's mask hides nothing.
        tiles = found["pixel_values"][0]
        layout = ImageLayout(text, (self.module.image_seq_len,) * len(tiles))
        return Pixels({"pixel_values": tiles}, layout)

    def vectors(self, tensors: dict[str, Tensor]) -> Tensor:
        # One tile at a time takes a small part of the memory, and stays in the CPU's caches.
        tiles = tensors["pixel_values"].split(1)
        return torch.cat([self.features(pixel_values=tile[None]) for tile in tiles])


class Llava(_FromTransformers):
    """LLaVA 1.5 and its kin: one span, with a vector for each patch of CLIP or SigLIP."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        towers = {"clip_vision_model": 1, "siglip_vision_model": 0}
        vision = config.section("vision_config")
        self._n_class_tokens = vision.choice("model_type", "clip_vision_model", towers)
        kind = settings.text("image_processor_type", "CLIPImageProcessor").removesuffix("Fast")
        if kind not in ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor"):
            raise settings.error(f"image_processor_type is {kind!r:.40}, which kvext cannot run")
        super().__init__(config, settings, f"{kind}Pil")

    def pixels(self, image: Any) -> Pixels:
        values = self.processed(image)["pixel_values"]
        height, width = values.shape[-2:]
        patch_size = self.config.vision_config.patch_size
        size = (height // patch_size) * (width // patch_size) + self._n_class_tokens
        if self.config.vision_feature_select_strategy == "default":  # which drops the first
            size -= 1
        return Pixels({"pixel_values": values}, ImageLayout("<image>", (size,)))


class Gemma3(_FromTransformers):
    """Gemma 3: a span of a fixed size for the image, and with pan and scan, one for each crop."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        settings = settings.with_values(
            pan_and_scan_min_crop_size=settings.size("pan_and_scan_min_crop_size", 256),
            pan_and_scan_max_num_crops=settings.size("pan_and_scan_max_num_crops", 4),
            pan_and_scan_min_ratio_to_activate=settings.number(
                "pan_and_scan_min_ratio_to_activate", 1.2
            ),
        )
        super().__init__(config, settings, "Gemma3ImageProcessorPil")

    def pixels(self, image: Any) -> Pixels:
        values = self.processed(image)["pixel_values"]
        text = _GEMMA3_IMAGE
        if len(values) > 1:  # These are the words that the model was trained with.
            crops = " ".join([_GEMMA3_IMAGE] * (len(values) - 1))
            text = (
                f"Here is the original image {text} and here are some crops to help you see "
                f"better {crops}"
            )
        sizes = (self.config.mm_tokens_per_image,) * len(values)
        return Pixels({"pixel_values": values}, ImageLayout(text, sizes))

    def vectors(self, tensors: dict[str, Tensor]) -> Tensor:
        crops = tensors["pixel_values"].split(1)
        return torch.cat([self.features(pixel_values=crop) for crop in crops])


class Gemma4(_FromTransformers):
    """Gemma 4: one span, whose size depends on the image's shape."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        if "vision_config" not in config:
            raise config.error("vision_config is missing, so the model has no image encoder")
        own_tower = f"{config.text('model_type')}_vision"
        config.section("vision_config").choice("model_type", own_tower, {own_tower: None})
        super().__init__(config, settings, "Gemma4ImageProcessorPil")

    def pixels(self, image: Any) -> Pixels:
        found = self.processed(image)
        tensors = {name: found[name] for name in ("pixel_values", "image_position_ids")}
        size = int(found["num_soft_tokens_per_image"][0])
        return Pixels(tensors, ImageLayout("<|image><|image|><image|>", (size,)))


class Gemma4Unified(Gemma4):
    """Gemma 4 without a tower, which projects each square of neighbouring patches directly.

    Its own processor needs torchvision. Gemma 4's gives the same, if a patch is that whole square.
    """

    def __init__(self, config: Settings, settings: Settings) -> None:
        side = settings.size("patch_size", 16) * settings.size("pooling_kernel_size", 3)
        super().__init__(config, settings.with_values(patch_size=side, pooling_kernel_size=1))


class Qwen(_FromTransformers):
    """Qwen3.5: one span, which is a grid of tokens at about the image's own resolution."""

    def __init__(self, config: Settings, settings: Settings) -> None:
        super().__init__(config, settings, "Qwen2VLImageProcessorPil")

    def pixels(self, image: Any) -> Pixels:
        found = self.processed(image)
        tensors = {name: found[name] for name in ("pixel_values", "image_grid_thw")}
        _, height, width = found["image_grid_thw"][0].tolist()
        merged = self.config.vision_config.spatial_merge_size
        n_rows = height // merged
        n_columns = width // merged
        layout = ImageLayout("<|image_pad|>", (n_rows * n_columns,))
        return Pixels(tensors, layout, (n_rows, n_columns))


def without_ignored_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a config's values, without the keys that must not take effect."""
    return {
        key: without_ignored_keys(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _IGNORED_KEYS
    }
