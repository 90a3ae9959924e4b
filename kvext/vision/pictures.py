"""Opens an image file, checks its size, and decodes it to the picture that a viewer would show."""

import base64
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvext.checks import checked_path
from kvext.errors import InputError, import_extra
from kvext.text.chat_images import GivenImage

MOST_IMAGES = 64  # in one request
MOST_PIXELS = 64_000_000
MOST_FILE_BYTES = 64 << 20
# A processor that scales the short side up would need gigabytes for a longer strip.
MOST_ASPECT_RATIO = 200
# A JPEG's decoder goes over all the pixels for each scan. Cameras and editors write 1 to 15.
MOST_JPEG_SCANS = 1000
_JPEG_START = b"\xff\xd8"
_JPEG_SCAN = b"\xff\xda"
_FORMATS = "JPEG", "PNG", "WEBP", "GIF"  # Some of Pillow's other readers start programs.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


class Picture:
    """An image whose header has been checked. Its pixels are decoded only when asked for."""

    def __init__(self, given: GivenImage) -> None:
        self._pillow = import_extra("PIL.Image", "vision")
        self.name = given.name
        self.content = given.value  # a PIL image, or a file's bytes
        if not isinstance(self.content, self._pillow.Image):
            self.content = _file_bytes(given)
        with self._decoding():
            width, height = self._opened().size
        size = f"{self.name} has {width} by {height} pixels"
        if not 0 < width * height <= MOST_PIXELS:
            raise InputError(f"{size}, but must have from 1 to {MOST_PIXELS} in all")
        if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
            raise InputError(
                f"{size}, but one side may be at most {MOST_ASPECT_RATIO} times the other"
            )

    def digest(self) -> bytes:
        """Return a hash of the content. A file is not decoded for this."""
        if isinstance(self.content, bytes):
            return hashlib.sha256(b"file" + self.content).digest()
        image = self.rgb()
        return hashlib.sha256(f"pixels {image.size}".encode() + image.tobytes()).digest()

    def rgb(self) -> Any:
        """Return a PIL image in RGB: upright, on white where it is transparent, and one frame."""
        pillow = self._pillow
        with self._decoding():
            image = import_extra("PIL.ImageOps", "vision").exif_transpose(self._opened())
            if image.mode == "F":
                raise InputError(f"{self.name} has the mode F, whose white is unknown: convert it")
            if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them.
                levels = np.asarray(image)
                grey = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
                grey[levels == image.info.get("transparency", -1)] = 255
                image = pillow.fromarray(grey)
            if image.has_transparency_data:
                white = pillow.new("RGBA", image.size, "white")
                image = pillow.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")

    def data_url(self) -> str:
        """Return the file as a URL that holds it."""
        kind = self._opened().get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.content).decode()}"

    def _opened(self) -> Any:
        if isinstance(self.content, bytes):
            return self._pillow.open(io.BytesIO(self.content), formats=_FORMATS)
        return self.content

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except self._pillow.UnidentifiedImageError:
            raise InputError(f"{self.name} is not a JPEG, PNG, WebP or GIF image") from None
        except self._pillow.DecompressionBombError:
            raise InputError(f"{self.name} is over the limit of {MOST_PIXELS} pixels") from None
        except Exception as error:  # Pillow's readers raise errors of many kinds.
            raise InputError(f"{self.name} is damaged or cut short: {error}") from error


def open_pictures(images: Sequence[GivenImage]) -> list[Picture]:
    """Check the number of a request's images, and all their headers, before any is decoded."""
    if len(images) > MOST_IMAGES:
        raise InputError(f"there are {len(images)} images, but the limit is {MOST_IMAGES}")
    return list(map(Picture, images))


def _file_bytes(given: GivenImage) -> bytes:
    name, value = given
    if isinstance(value, bytes | bytearray | memoryview):
        content = bytes(value)
    elif isinstance(value, str) and value[:5].lower() == "data:":
        content = _from_data_url(name, value)
    elif isinstance(value, str) and _WEB_URL.match(value):
        raise InputError(f"{name} is {value!r:.60}, but kvext fetches nothing: give a file")
    elif isinstance(value, str | os.PathLike):
        path = checked_path(name, value)
        try:
            with path.open("rb") as file:
                content = file.read(MOST_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read the image {path!s:.200}: {error.strerror}") from None
    else:
        raise TypeError(f"{name} must be a path, bytes or a PIL image, not {type(value).__name__}")
    if len(content) > MOST_FILE_BYTES:
        raise InputError(f"{name} is over the limit of {MOST_FILE_BYTES} bytes")
    if content.startswith(_JPEG_START) and content.count(_JPEG_SCAN) > MOST_JPEG_SCANS:
        raise InputError(f"{name} is over the limit of {MOST_JPEG_SCANS} scans in a JPEG")
    return content


def _from_data_url(name: str, url: str) -> bytes:
    head = _DATA_URL.match(url)
    if not head:
        raise InputError(f"{name} is {url!r:.40}, but must start like 'data:image/png;base64,'")
    try:
        # Some encoders break their output into lines.
        digits = url[head.end() :].encode("ascii").translate(None, b"\r\n")
        return base64.b64decode(digits, validate=True)
    except ValueError as error:
        raise InputError(f"{name} is not valid base64: {error}") from None
