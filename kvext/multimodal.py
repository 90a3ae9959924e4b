"""onnxruntime-genai's classes for images: files, the processor, and the inputs that it makes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from kvext.cache.images import Images as PlacedImages
from kvext.checks import checked_text, checked_type
from kvext.core import ModelCore
from kvext.decoding import TokenizerCore, TokenizerStream
from kvext.errors import InputError, shown
from kvext.options import Options
from kvext.tensor import Tensor
from kvext.text.chat_images import GivenImage, placed
from kvext.text.image_syntax import SpanPlace
from kvext.text.lengths import check_characters, encoded_within
from kvext.vision.pictures import Picture, open_pictures
from kvext.vision.pixels import Pixels


class Images:
    """Holds image files whose headers have been checked. `open` and `open_bytes` make one."""

    pictures: list[Picture]

    def __init__(self) -> None:
        raise TypeError("Images has no constructor: call Images.open or Images.open_bytes")

    @classmethod
    def open(cls, *paths: str | os.PathLike[str]) -> Self:
        """Read the files at those paths."""
        for path in paths:
            checked_type("each path", path, str | os.PathLike, "a string or a Path")
        return cls._of([GivenImage(f"{os.fspath(path):.200}", path) for path in paths])

    @classmethod
    def open_bytes(cls, *files: bytes) -> Self:
        """Take the contents of image files."""
        for file in files:
            checked_type("each file", file, bytes | bytearray | memoryview, "bytes")
        return cls._of([GivenImage(f"image {i}", file) for i, file in enumerate(files, 1)])

    @classmethod
    def _of(cls, given: list[GivenImage]) -> Self:
        if not given:
            raise InputError("no image is given, but Images needs at least one")
        images = cls.__new__(cls)
        images.pictures = open_pictures(given)
        return images


@dataclass(frozen=True)
class _Processed:
    """Records the tensors that a processor made, and the images from which it made them."""

    core: ModelCore
    tensors: dict[str, Tensor]
    pictures: list[Picture]
    pixels: list[Pixels]
    places: list[SpanPlace]


class NamedTensors:
    """Holds a model's inputs by name, such as "input_ids" and "pixel_values"."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.processed: _Processed | None = None  # if a processor made these from images

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise InputError(f"no tensor is named {shown(name)}: there are {self.keys()}")
        return self._tensors[name]

    def __setitem__(self, name: str, value: Any) -> None:
        checked_type("name", name, str, "a string")
        self._tensors[name] = value if isinstance(value, Tensor) else Tensor(value)

    def __delitem__(self, name: str) -> None:
        self[name]
        del self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def keys(self) -> list[str]:
        return list(self._tensors)


class MultiModalProcessor:
    """Turns a prompt and its images into inputs for `Generator.set_inputs`, and ids into text."""

    def __init__(self, model: ModelCore) -> None:
        if not isinstance(model, ModelCore):
            raise TypeError("a processor must be made by Model.create_multimodal_processor")
        self._syntax = model.vision.syntax
        self._model = model
        self.core = TokenizerCore(model.codec, max(model.codec.size, model.vocab_size))

    def __call__(
        self, prompt: str, *, images: Images | None = None, audios: None = None
    ) -> NamedTensors:
        """Return the inputs for a prompt that has the model's own tag for each of the images."""
        checked_text("prompt", prompt)
        checked_type("images", images, Images | None, "a kvext.Images or None")
        if audios is not None:
            raise InputError("audios is given, but kvext has no audio encoder")
        model = self._model
        check_characters("the prompt", len(prompt), model.context_length)
        pictures = images.pictures if images else []
        self._syntax.check_count(prompt, len(pictures))

        pixels = list(map(model.vision.pixels, pictures))
        encode = partial(
            encoded_within, "the prompt", model.codec.encode, n_tokens=model.context_length
        )
        ids, places = self._syntax.ids(
            model.codec, encode, prompt, [each.layout for each in pixels]
        )
        inputs = NamedTensors()
        inputs["input_ids"] = np.array([ids], np.int32)
        if pixels:
            for name in pixels[0].tensors:
                inputs[name] = torch.cat([each.tensors[name] for each in pixels])
            tensors = {name: inputs[name] for name in inputs}
            for tensor in tensors.values():
                tensor.as_numpy().flags.writeable = False
            inputs.processed = _Processed(model, tensors, pictures, pixels, places)
        return inputs

    def decode(self, tokens: Any) -> str:
        """Return the tokens' text, without special tokens and images."""
        return self.core.decode_given(tokens)

    def create_stream(self) -> TokenizerStream:
        """Return a stream that decodes one token at a time."""
        return TokenizerStream(self)


def encoded_images(core: ModelCore, options: Options, inputs: NamedTensors) -> PlacedImages:
    """Check a generator's inputs, and encode any images among them with its adapter."""
    checked_type("inputs", inputs, NamedTensors, "a kvext.NamedTensors")
    processed = inputs.processed
    if processed is None:
        if inputs.keys() != ["input_ids"]:
            raise InputError(
                f"inputs holds {shown(inputs.keys())}, but must hold only input_ids unless "
                f"the model's processor made it"
            )
        return ()
    if processed.core is not core:
        raise InputError("inputs was made by the processor of another model")
    for name in sorted({*inputs, *processed.tensors}):
        if name not in inputs or inputs[name] is not processed.tensors.get(name):
            raise InputError(
                f"{name} in inputs has been changed, but a prompt with images must stay as the "
                f"processor made it"
            )
    images = core.vision.encode(
        processed.pictures, options.max_length, options.adapter, options.salt, processed.pixels
    )
    return placed(processed.places, images)
