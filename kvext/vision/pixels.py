"""An image that is ready for the encoder, and the image processor's settings."""

from typing import NamedTuple

from torch import Tensor

from kvext.loading.source import Source
from kvext.settings import Settings
from kvext.text.image_syntax import ImageLayout

_WHOLE_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"
PROCESSOR_FILES = _WHOLE_PROCESSOR, _IMAGE_PROCESSOR


class Pixels(NamedTuple):
    """Holds one image, scaled and cut as the model's encoder takes it."""

    # The keys are those of the model's own processor. Several images join along the first axis.
    tensors: dict[str, Tensor]
    layout: ImageLayout
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, for Qwen3.5


def processor_settings(source: Source) -> Settings:
    """Return the image processor's settings. Newer folders nest them in the whole processor's."""
    whole = source.settings(_WHOLE_PROCESSOR, optional=True)
    if "image_processor" in whole:
        return whole.section("image_processor")
    return source.settings(_IMAGE_PROCESSOR)
