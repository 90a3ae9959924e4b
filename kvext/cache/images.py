"""Images as the cache knows them: vectors in place of tokens, named by a hash of their content."""

import bisect
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvext.checks import INT32_MAX, ceil_div
from kvext.errors import InputError

IMAGE = -(2**31)  # stands in a row's tokens for each token of an image
_DIGEST_BYTES = 32


@dataclass(frozen=True, eq=False)
class ImageTokens:
    """One encoded image. Images with the same digest are trusted to have the same vectors."""

    digest: bytes  # a SHA-256 of the content and the encoder
    # A float32 CPU tensor [n_tokens, hidden_size], which takes the place of the tokens' embeddings
    # as transformers' `inputs_embeds` do. Rows keep it, so it must never be written to.
    vectors: Any
    grid: tuple[int, int] | None = None  # its rows and columns of tokens


# Each image with the index of its first placeholder in a list of ids, in ascending order.
Images = tuple[tuple[int, ImageTokens], ...]


class ImageRule(NamedTuple):
    """How a model treats an image's tokens. By default, it treats them as it does text."""

    is_bidirectional: bool = False  # whether, in some layers, they all see each other
    has_grid: bool = False  # whether their positions have a part for the row and one for the column


CAUSAL = ImageRule()


class Span(NamedTuple):
    """Consecutive tokens of one image in a row. It has all of them, unless an edit cut it."""

    start: int  # the index in the row of its first token
    size: int
    image: ImageTokens
    rule: ImageRule
    offset: int = 0  # the index in the image of its first token; only a compaction raises it

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def n_columns(self) -> int:
        """The width of its grid, or 0 if its positions are those of text."""
        return self.image.grid[1] if self.rule.has_grid and self.image.grid else 0

    @property
    def n_positions(self) -> int:
        """How many positions it takes. After a grid, text goes on from the largest in any part."""
        if not self.n_columns:
            return self.size
        return max(ceil_div(self.size, self.n_columns), min(self.size, self.n_columns))

    @property
    def key(self) -> bytes:
        """All that its tokens' K/V depends on, besides the tokens before it."""
        n_seen = self.size if self.rule.is_bidirectional else 0
        numbers = struct.pack("<4i", self.start, self.offset, n_seen, self.n_columns)
        return self.image.digest + numbers


Spans = tuple[Span, ...]  # in ascending order


def overlapping(spans: Spans, start: int, end: int) -> Spans:
    """Return the spans that have a token at an index from `start` up to `end`."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    last = bisect.bisect_left(spans, end, key=lambda span: span.start)
    return spans[first:last]


def cut_by(spans: Spans, length: int) -> Span | None:
    """Return the span, if any, of which the row's first `length` tokens hold only a part."""
    return next(iter(overlapping(spans, length, length)), None)


def truncated(spans: Spans, length: int) -> Spans:
    """Return what the row's first `length` tokens hold of the spans."""
    kept = overlapping(spans, 0, length)
    return tuple(span._replace(size=min(span.size, length - span.start)) for span in kept)


def selected(spans: Spans, kept: Sequence[int]) -> Spans:
    """Return the spans of a row that keeps only the tokens at those ascending indices."""
    pieces = []
    for span in spans:
        new_indices = range(*(bisect.bisect_left(kept, edge) for edge in (span.start, span.end)))
        # Tokens that stay neighbours have all moved by the same distance.
        for _, group in itertools.groupby(new_indices, lambda index: kept[index] - index):
            run = list(group)
            offset = span.offset + kept[run[0]] - span.start
            pieces.append(span._replace(start=run[0], size=len(run), offset=offset))
    return tuple(pieces)


def first_difference(a: Spans, b: Spans) -> int:
    """Return the first index at which two rows' images give different K/V, or else INT32_MAX."""
    for one, other in itertools.zip_longest(a, b):
        if one is None or other is None or one.key != other.key:
            return min(span.start for span in (one, other) if span is not None)
        if one.size != other.size:
            return int(min(one.end, other.end))
    return INT32_MAX


def check_images(images: Images, tokens: Sequence[int], hidden_size: int, rule: ImageRule) -> None:
    """Raise an InputError unless the images suit the model, and take every negative id's place."""
    is_text = np.ones(len(tokens), bool)
    previous_end = 0
    for number, (start, image) in enumerate(images):
        name = f"image {number}"
        check_image(name, image, hidden_size, rule)
        end = start + len(image.vectors)
        if start < previous_end or end > len(tokens):
            raise InputError(
                f"{name} takes the tokens from {start} up to {end}, "
                f"but must lie between {previous_end} and {len(tokens)}"
            )
        is_text[start:end] = False
        previous_end = end
    strays = np.flatnonzero(is_text & (np.asarray(tokens) < 0))
    if strays.size:
        raise InputError(f"tokens[{strays[0]}] is {tokens[strays[0]]}, but no image is there")


def check_image(name: str, image: ImageTokens, hidden_size: int, rule: ImageRule) -> None:
    """Raise an InputError unless the image suits the model."""
    vectors = np.asarray(image.vectors)
    if vectors.dtype != np.float32 or vectors.shape[1:] != (hidden_size,) or not vectors.size:
        raise InputError(
            f"{name} is {vectors.dtype} {list(vectors.shape)}, "
            f"but must be float32 [n, {hidden_size}], n > 0"
        )
    if not np.isfinite(vectors).all():
        raise InputError(f"{name} holds NaN or infinity, but must be finite")
    if len(image.digest) != _DIGEST_BYTES:
        raise InputError(
            f"{name} has a digest of {len(image.digest)} bytes, but needs one of {_DIGEST_BYTES}"
        )
    n_rows, n_columns = image.grid or (0, 0)
    if rule.has_grid and (n_rows < 1 or n_rows * n_columns != len(vectors)):
        raise InputError(
            f"{name} has the grid {image.grid}, but this model needs "
            f"the rows and columns of its {len(vectors)} tokens"
        )
