"""Carries a conversation's images from its messages, through the chat template, to its ids."""

import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvext.cache.images import Images, ImageTokens
from kvext.errors import InputError
from kvext.settings import Settings
from kvext.text.codec import Codec
from kvext.text.image_syntax import Encode, ImageLayout, ImageSyntax, SpanPlace

IMAGE_PARTS = "image", "image_url"


class GivenImage(NamedTuple):
    """An image as a caller gave it. Nothing has been opened yet."""

    name: str  # for messages
    value: Any  # a path, a file's bytes, a PIL image or a data: URL


class EncodedImage(NamedTuple):
    """An image as the language model takes it."""

    layout: ImageLayout
    spans: tuple[ImageTokens, ...]


class ImageReader(Protocol):
    """Encodes the images of one request."""

    @property
    def syntax(self) -> ImageSyntax:
        """How the model spells an image. This raises if the model cannot take any."""

    def read(self, images: Sequence[GivenImage], max_length: int) -> list[EncodedImage]:
        """Encode the images, unless they have more tokens than `max_length`."""


class ImageMarks:
    """Collects a conversation's images, and gives each a mark that stands for it in a text.

    So a message's content stays one string while it is escaped and fitted to the template. The mark
    is random, so that no text can spell it.
    """

    def __init__(self) -> None:
        self.images: list[GivenImage] = []
        self._key = secrets.token_hex(16)

    def add(self, part: Settings) -> str:
        """Note the image in a part of a message's content, and return its mark."""
        if part.text("type") == "image_url":
            is_bare = isinstance(part.values.get("image_url"), str)
            value = part.text("image_url") if is_bare else part.section("image_url").text("url")
            # The server gives its images in this form alone, so this keeps it from opening a path.
            if value[:5].lower() != "data:":
                raise part.error(
                    f"image_url is {value!r:.60}, but must be a data: URL, "
                    f"because kvext fetches nothing"
                )
        elif "image" in part:
            value = part.values["image"]
        else:
            raise part.error("type is 'image', but image is missing")
        self.images.append(GivenImage(part.origin, value))
        return f"{self._key}({len(self.images) - 1})"

    def for_template(
        self, messages: list[dict[str, Any]], syntax: ImageSyntax, takes_parts: bool
    ) -> tuple[list[dict[str, Any]], list[GivenImage]]:
        """Replace the marks with image parts, or else with the family's own text for an image.

        Return the messages, and the images in their order there, since tools' results may move.
        """
        mark = re.compile(rf"{self._key}\(([0-9]+)\)")
        converted = []
        images: list[GivenImage] = []
        for message in messages:
            first, *rest = mark.split(message["content"])
            text = first
            parts = [{"type": "text", "text": first}]
            for index, piece in zip(rest[::2], rest[1::2], strict=True):
                text += syntax.written(len(images)) + piece
                parts += [{"type": "image"}, {"type": "text", "text": piece}]
                images.append(self.images[int(index)])
            if rest and takes_parts and message["role"] == "user":
                parts = [part for part in parts if part.get("text") != ""]
                converted.append(message | {"content": parts})
            else:
                converted.append(message | {"content": text})
        return converted, images


def encoded_with_images(
    codec: Codec,
    encode: Encode,
    text: str,
    images: Sequence[GivenImage],
    reader: ImageReader,
    max_length: int,
) -> tuple[list[int], Images]:
    """Return the ids of a chat's rendered text, and the spans of its images."""
    syntax = reader.syntax
    try:
        syntax.check_count(text, len(images))
    except InputError as error:
        raise InputError(f"the chat template does not show each image once: {error}") from None
    encoded = reader.read(images, max_length)
    layouts = [image.layout for image in encoded]
    ids, places = syntax.ids(codec, syntax.chat_encoder(codec, encode), text, layouts)
    return ids, placed(places, encoded)


def placed(places: Sequence[SpanPlace], images: Sequence[EncodedImage]) -> Images:
    return tuple((place.start, images[place.image].spans[place.span]) for place in places)
