"""Finds the tensors of a checkpoint's image encoder, under whichever names they were saved."""

import re

from torch import Tensor

from kvext.errors import InputError
from kvext.loading.safetensors_files import SafetensorsFiles
from kvext.loading.source import Source

# The modules that make up an image encoder, in all the families.
_ENCODER = re.compile(
    r"(vision_tower|multi_modal_projector|vision_model|connector|visual|embed_vision"
    r"|vision_embed_tokens)\."
)
# These differ between checkpoints, adapters and versions of transformers, for the same module.
_RENAMINGS = (
    (re.compile(r"^model\."), ""),
    (re.compile(r"\.(vision_model|multimodal_embedder)\."), "."),
    (re.compile(r"^vision_embedder\."), "embed_vision."),
)


def encoder_name(name: str) -> str | None:
    """Return the one name for all spellings of an encoder's tensor, or None for another tensor."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name if _ENCODER.match(name) else None


class EncoderTensors:
    """Reads an image encoder's tensors by any of their names, each when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files = SafetensorsFiles(source)
        self._stored = {own: name for name in self._files if (own := encoder_name(name))}

    def __contains__(self, name: str) -> bool:
        return encoder_name(name) in self._stored

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored.get(encoder_name(name) or "")
        if stored is None:
            raise InputError(f"{self._source.name} lacks its image encoder's tensor {name}")
        return self._files[stored]
