"""Turns a model's images into vectors. It loads the encoder at the first image, and has a cache."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from kvext.cache.images import ImageTokens
from kvext.errors import InputError, import_extra
from kvext.loading.description import Description
from kvext.nn.adapter import Adapter
from kvext.settings import Settings
from kvext.system import forking
from kvext.text.chat_images import EncodedImage, GivenImage
from kvext.text.image_syntax import SYNTAXES, ImageSyntax
from kvext.text.lengths import TextTooLongError
from kvext.vision.pictures import Picture, open_pictures
from kvext.vision.pixels import PROCESSOR_FILES, Pixels

if TYPE_CHECKING:
    from kvext.vision.encoder import Encoder

MOST_CACHED_BYTES = 512 << 20  # of vectors
# A tenant's salt, the adapter's `encoder_fingerprint`, and the hash of the image's content.
_Key = tuple[bytes, str, bytes]


class Vision:
    """Encodes one model's images. It never takes the model's lock, so steps go on meanwhile."""

    def __init__(self, description: Description, device: torch.device, dtype: torch.dtype) -> None:
        """Fetch the processor's settings, and nothing else. `dtype` is the encoder's."""
        self._config = description.config
        self._obstacle = _obstacle(description)
        self._source = description.source
        if not self._obstacle:
            self._source = self._source.keeping(PROCESSOR_FILES)
        self._device = device
        self._dtype = dtype
        self._encoder: Encoder | None = None
        # Loading, decoding and encoding hold this lock, so that one image at a time takes memory.
        # So does adding to the cache. A lookup does not, so that a cached image waits for nothing.
        self._lock = forking.new_lock()
        self._cache: OrderedDict[_Key, EncodedImage] = OrderedDict()
        self._n_cached_bytes = 0

    @property
    def takes_images(self) -> bool:
        return not self._obstacle

    @property
    def syntax(self) -> ImageSyntax:
        """How the model spells an image. This raises if the model cannot take any."""
        if self._obstacle:
            raise InputError(self._obstacle)
        assert isinstance(self._config, Settings)
        return SYNTAXES[self._config.text("model_type")]

    def pixels(self, picture: Picture) -> Pixels:
        """Decode an image, and scale and cut it for the encoder."""
        with self._lock:
            return self._loaded().pixels(picture)

    def encode(
        self,
        pictures: Sequence[Picture],
        max_length: int,
        adapter: Adapter | None,
        salt: bytes,
        known_pixels: Sequence[Pixels] = (),
    ) -> list[EncodedImage]:
        """Return each image's vectors, from the cache if they are there.

        An image that would take the total over `max_length` tokens is refused before it is encoded.
        A caller that has the pictures' pixels already gives them as `known_pixels`.
        """
        turns = self.encode_in_turns(pictures, max_length, adapter, salt, known_pixels)
        return [image for image in turns if image is not None]

    def encode_in_turns(
        self,
        pictures: Sequence[Picture],
        max_length: int,
        adapter: Adapter | None,
        salt: bytes,
        known_pixels: Sequence[Pixels] = (),
    ) -> Iterator[EncodedImage | None]:
        """Yield what `encode` returns, and also None just before each wait for the encoder."""
        n_tokens = 0
        for index, picture in enumerate(pictures):
            key = salt, adapter.encoder_fingerprint if adapter else "", picture.digest()
            image = self._cached(key)
            if image is None:
                yield None
                with self._lock:
                    image = self._cached(key)  # Another thread may have just encoded it.
                    if image is None:
                        pixels = known_pixels[index] if known_pixels else self.pixels(picture)
                        _check_fits(picture, n_tokens + sum(pixels.layout.sizes), max_length)
                        image = _in_spans(pixels, self._loaded().vectors(pixels, adapter))
                        self._keep(key, image)
            n_tokens += sum(image.layout.sizes)
            _check_fits(picture, n_tokens, max_length)
            yield image

    def release_cache(self) -> None:
        with self._lock:
            self._cache = OrderedDict()
            self._n_cached_bytes = 0

    def _loaded(self) -> "Encoder":
        if self._encoder is None:
            assert isinstance(self._config, Settings)
            import_extra("transformers", "vision")
            from kvext.vision.encoder import Encoder

            self._encoder = Encoder(self._source, self._config, self._device, self._dtype)
        return self._encoder

    def _cached(self, key: _Key) -> EncodedImage | None:
        with contextlib.suppress(KeyError):
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def _keep(self, key: _Key, image: EncodedImage) -> None:
        self._n_cached_bytes += _n_bytes(image)
        self._cache[key] = image
        while self._cache and self._n_cached_bytes > MOST_CACHED_BYTES:
            _, dropped = self._cache.popitem(last=False)
            self._n_cached_bytes -= _n_bytes(dropped)


@dataclass(frozen=True)
class RequestImages:
    """Reads the images of one chat, with its adapter and within its tenant's part of the cache."""

    vision: Vision
    adapter: Adapter | None
    salt: bytes

    @property
    def syntax(self) -> ImageSyntax:
        return self.vision.syntax

    def read(self, images: Sequence[GivenImage], max_length: int) -> list[EncodedImage]:
        return self.vision.encode(open_pictures(images), max_length, self.adapter, self.salt)


def _obstacle(description: Description) -> str:
    """Return why the model cannot take images, or "" if it can."""
    config = description.config
    name = description.source.name
    if not isinstance(config, Settings):
        kind = "an ONNX export" if config is None else "a GGUF file"
        return (
            f"{name} is {kind}, from which kvext reads no image encoder: for images, load the "
            f"model's Hugging Face folder, with quantize='int4' if it must be small"
        )
    kind = config.text("model_type", "")
    if kind not in SYNTAXES:
        return (
            f"{name} has no image encoder that kvext can run: its model_type is {kind!r:.40}, "
            f"but images need one of {', '.join(SYNTAXES)}"
        )
    if "vision_config" in config.nulls:
        return f"{name} has no image encoder: its vision_config is null"
    return ""


def _check_fits(picture: Picture, n_tokens: int, max_length: int) -> None:
    if n_tokens > max_length:
        raise TextTooLongError(
            f"with {picture.name}, the images have {n_tokens} tokens, "
            f"but max_length is {max_length}"
        )


def _in_spans(pixels: Pixels, vectors: torch.Tensor) -> EncodedImage:
    """Cut an image's vectors into its spans.

    A span's digest is that of its vectors, so it covers the content, the encoder and any adapter.
    """
    spans = []
    for own in vectors.split(list(pixels.layout.sizes)):
        digest = hashlib.sha256(repr(pixels.grid).encode() + own.numpy().tobytes()).digest()
        spans.append(ImageTokens(digest, own, pixels.grid))
    return EncodedImage(pixels.layout, tuple(spans))


def _n_bytes(image: EncodedImage) -> int:
    return sum(span.vectors.nbytes for span in image.spans)
