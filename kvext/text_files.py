"""The one place where the bytes of a text file, or of a pipe, become text."""

import io
from typing import BinaryIO

from kvext.errors import InputError

_BYTES_OF_CONTEXT = 20  # how much an error shows of what precedes a bad byte


def read_text(source: bytes | BinaryIO, described: str, max_characters: int = -1) -> str:
    """Decode strict UTF-8, drop any byte order mark, and end each line with a plain newline.

    `described` names the source in an error. A stream is left open.
    """
    stream = io.BytesIO(source) if isinstance(source, bytes) else source
    reader = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        return reader.read(max_characters)
    except UnicodeDecodeError as error:
        context = error.object[max(error.start - _BYTES_OF_CONTEXT, 0) : error.end]
        raise InputError(
            f"{described} is not UTF-8 ({error.reason} at the end of {context!r}): save it as UTF-8"
        ) from None
    finally:
        reader.detach()
