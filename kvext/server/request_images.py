"""Encodes a request's images without making a thread that reads bodies wait for the encoder.

The first reading of a body stops at an image that is not in the cache. The request's images are
then encoded one at a time, and the body is read again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvext.options import Options
from kvext.server.refusals import Refusal
from kvext.text.chat_images import EncodedImage, GivenImage
from kvext.text.image_syntax import ImageSyntax
from kvext.vision.pictures import open_pictures
from kvext.vision.vision import Vision

MOST_BYTES_WITH_IMAGES = 32 << 20


class NewImageError(Exception):
    """Ends the reading of a body that has an image which is not in the cache."""


class ImageProgress:
    """Keeps the images that have been encoded for one request, and encodes the others on demand."""

    def __init__(self) -> None:
        self.n_bytes = 0  # of all the data: URLs, including those of a stored conversation
        self.is_complete = False
        self._encoded: list[EncodedImage] = []
        self._remaining: Iterator[EncodedImage | None] = iter(())

    def result(
        self, vision: Vision, options: Options, images: Sequence[GivenImage], max_length: int
    ) -> list[EncodedImage]:
        """Return the encoded images, or raise NewImageError if `advance` must run first."""
        if not self.is_complete:
            self.n_bytes = sum(len(image.value) for image in images)
            if self.n_bytes > MOST_BYTES_WITH_IMAGES:
                raise Refusal(
                    413,
                    f"the conversation's images have {self.n_bytes} bytes, "
                    f"but the limit is {MOST_BYTES_WITH_IMAGES}",
                )
            self._remaining = vision.encode_in_turns(
                open_pictures(images), max_length, options.adapter, options.salt
            )
            self.advance()
        if not self.is_complete:
            raise NewImageError
        return self._encoded

    def advance(self) -> None:
        """Encode any image that is due, and take those after it from the cache, up to a new one."""
        for image in self._remaining:
            if image is None:
                return
            self._encoded.append(image)
        self.is_complete = True


@dataclass(frozen=True)
class ServedImages:
    """Reads a chat's images without ever running the encoder."""

    vision: Vision
    options: Options
    progress: ImageProgress

    @property
    def syntax(self) -> ImageSyntax:
        return self.vision.syntax

    def read(self, images: Sequence[GivenImage], max_length: int) -> list[EncodedImage]:
        return self.progress.result(self.vision, self.options, images, max_length)
