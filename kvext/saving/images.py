"""Stores the images of a generator's rows, each of them once. docs/editing.md has the format."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.cache.images import CAUSAL, IMAGE, ImageTokens, Span, check_image
from kvext.checks import INT32_MAX
from kvext.errors import InputError
from kvext.nn.architecture import Architecture
from kvext.saving.stored import StoredTensors
from kvext.search.sequence import Sequence
from kvext.settings import Settings

_SPAN_FIELDS = 4  # its start, its size, its image's number, and its offset in that image


class ImageWriter:
    """Numbers the images that the sequences hold."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._images: dict[bytes, tuple[int, ImageTokens]] = {}  # by digest, each with its number

    def parts(self, sequence: Sequence) -> dict[str, list[int]]:
        """Return what is stored of a sequence's images, by the last part of each tensor's name."""
        if not sequence.row.images:
            return {}
        fields = []
        for span in sequence.row.images:
            entry = len(self._images), span.image
            number, _ = self._images.setdefault(span.image.digest, entry)
            fields += [span.start, span.size, number, span.offset]
        placeholders = [sequence.tokens[index] for index in placeholder_indices(sequence)]
        return {"spans": fields, "placeholders": placeholders}

    def values(self) -> dict[str, Any]:
        """Return the values for the file's JSON. A generator without images has none."""
        if not self._images:
            return {}
        grids = [{"grid": image.grid} for _, image in self._images.values()]
        return {"images": grids, "image_settings": _settings(self._architecture)}

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {f"image.{n}": np.asarray(image.vectors) for n, image in self._images.values()}


class ImageReader:
    """Reads a file's images, and gives each sequence its own."""

    def __init__(self, architecture: Architecture, state: Settings, stored: StoredTensors) -> None:
        self._architecture = architecture
        self._stored = stored
        entries = state.items("images").sections() if "images" in state else []
        if entries and state.section("image_settings").values != _settings(architecture):
            raise InputError(
                f"{state.origin} was saved with another model: the settings for images differ"
            )
        self._images = [self._image(f"image.{n}", entry) for n, entry in enumerate(entries)]

    def _image(self, name: str, values: Settings) -> ImageTokens:
        arch = self._architecture
        vectors = self._stored.floats(name, None, arch.hidden_size)
        if vectors is None:
            raise self._stored.error(f"the tensor {name} is missing")
        grid = None
        if "grid" in values:
            sides = values.items("grid", 2)
            n_rows, n_columns = map(sides.size, sides.values)
            grid = n_rows, n_columns
        # A digest from the file could name another image, whose users would then get this one's
        # pages from the prefix index. So a loaded image is named by its own vectors.
        digest = hashlib.sha256(f"saved {grid}".encode() + vectors.tobytes()).digest()
        image = ImageTokens(digest, vectors, grid)
        try:
            check_image(name, image, arch.hidden_size, arch.image_rule)
        except InputError as error:
            raise self._stored.error(str(error)) from None
        return image

    def restore(self, name: str, sequence: Sequence) -> None:
        """Put the images into a sequence that has its other tokens."""
        if f"{name}.spans" not in self._stored:
            return
        row = sequence.row
        fields = self._stored.ints(f"{name}.spans", None, 0, INT32_MAX)
        if len(fields) % _SPAN_FIELDS:
            raise self._stored.error(f"{name}.spans must have {_SPAN_FIELDS} entries for each span")
        rule = self._architecture.image_rule
        spans: list[Span] = []
        for start, size, number, offset in fields.reshape(-1, _SPAN_FIELDS).tolist():
            n_vectors = len(self._images[number].vectors) if number < len(self._images) else 0
            is_in_image = offset + size <= n_vectors and (offset == 0 or rule == CAUSAL)
            is_in_row = (spans[-1].end if spans else 0) <= start < start + size <= len(row.tokens)
            if not (is_in_image and is_in_row) or any(row.tokens[start : start + size]):
                raise self._stored.error(f"span {len(spans)} of {name} fits no image or no tokens")
            spans.append(Span(start, size, self._images[number], rule, offset))
            for index in range(start, start + size):
                row.tokens[index] = IMAGE
        row.images = tuple(spans)
        indices = placeholder_indices(sequence)
        vocab_size = self._architecture.vocab_size
        ids = self._stored.ints(f"{name}.placeholders", len(indices), -INT32_MAX, vocab_size)
        for index, token in zip(indices, ids.tolist(), strict=True):
            sequence.tokens[index] = token


def placeholder_indices(sequence: Sequence) -> list[int]:
    """Return the indices of the visible tokens in whose place the model gets an image."""
    if not sequence.row.images:
        return []
    real = np.delete(np.arange(len(sequence)), sequence.padding).tolist()
    return [index for span in sequence.row.images for index in real[span.start : span.end]]


def _settings(arch: Architecture) -> dict[str, list[int]]:
    """Return what changes only an image's K/V, and so is not in the model's fingerprint."""
    layers = [index for index, each in arch.attentions.items() if each.sees_whole_images]
    return {"bidirectional_layers": layers, "grid_pairs": list(arch.grid_pairs or ())}
