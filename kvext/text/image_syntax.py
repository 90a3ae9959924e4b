"""How each family spells an image in a prompt, and how that spelling becomes the image's ids."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvext.errors import InputError
from kvext.text.codec import Codec

Encode = Callable[[str], list[int]]


class ImageLayout(NamedTuple):
    """Says what takes the place of one image's tag.

    An image has one or more spans, which are runs of vectors. SmolVLM, for one, has a span for each
    tile, with ordinary tokens between them.
    """

    text: str  # It spells the family's `token` once for each span.
    sizes: tuple[int, ...]  # the number of vectors in each span


class SpanPlace(NamedTuple):
    """Says where one span of an image stands among a prompt's ids."""

    start: int
    image: int  # the image's index
    span: int  # the span's index within that image


@dataclass(frozen=True)
class ImageSyntax:
    """A family's spellings for images. A prompt's tags stand for its images, in their order."""

    tag: str  # what a chat template writes for an image
    token: str  # the token whose id stands for each of the image's vectors
    opening: str = ""  # what a chat template writes before the tag
    closing: str = ""  # and what it writes after it
    frames: tuple[str, ...] = ()  # the other tokens that an image brings with it

    @property
    def spellings(self) -> frozenset[str]:
        """What a message's text must not be able to spell."""
        return frozenset([self.tag, self.token, *self.frames]) - {""}

    def written(self, index: int) -> str:
        """Return the text for an image, where the chat template will not write it."""
        return self.opening + self.tag + self.closing

    def check_count(self, text: str, n_images: int) -> None:
        """Raise unless the text has a tag for each image."""
        n_tags = text.count(self.tag)
        if n_tags != n_images:
            raise InputError(
                f"the number of images is {n_images}, but the number of {self.tag} tags in the "
                f"prompt is {n_tags}"
            )

    def ids(
        self, codec: Codec, encode: Encode, text: str, layouts: Sequence[ImageLayout]
    ) -> tuple[list[int], list[SpanPlace]]:
        """Return the ids of a text whose tags have been counted, and the places of the spans."""
        first, *pieces = text.split(self.tag)
        # The text is encoded whole, because a layout's line breaks may merge with their neighbours.
        text = first + "".join(
            layout.text + piece for layout, piece in zip(layouts, pieces, strict=True)
        )
        short_ids = encode(text)
        spans = [
            (image, span, size)
            for image, layout in enumerate(layouts)
            for span, size in enumerate(layout.sizes)
        ]
        placeholder = codec.token_id(self.token)
        if placeholder is None:
            raise InputError(f"the model's tokenizer lacks {self.token}, which its images need")
        if short_ids.count(placeholder) != len(spans):
            raise InputError(f"the prompt spells {self.token}, which only an image may bring")

        ids: list[int] = []
        places: list[SpanPlace] = []
        for token in short_ids:
            if token == placeholder:
                image, span, size = spans[len(places)]
                places.append(SpanPlace(len(ids), image, span))
                ids += [token] * size
            else:
                ids.append(token)
        return ids, places

    def chat_encoder(self, codec: Codec, encode: Encode) -> Encode:
        """Return the function with which `ids` encodes the text of a chat."""
        return encode


class _NumberedTags(ImageSyntax):
    """Phi-3-vision's syntax: `<|image_2|>` is the second image, and its vectors have the id -2."""

    _TAG = re.compile(r"<\|image_([0-9]{1,9})\|>")

    def written(self, index: int) -> str:
        return f"<|image_{index + 1}|>\n"

    def check_count(self, text: str, n_images: int) -> None:
        numbers = list(map(int, self._TAG.findall(text)))
        if sorted(numbers) != list(range(1, n_images + 1)):
            raise InputError(
                f"the number of images is {n_images}, but the prompt's <|image_N|> tags have the "
                f"numbers {numbers!r:.60}: each image needs one tag, and they count from 1"
            )

    def ids(
        self, codec: Codec, encode: Encode, text: str, layouts: Sequence[ImageLayout]
    ) -> tuple[list[int], list[SpanPlace]]:
        first, *rest = self._TAG.split(text)
        ids = encode(first)
        places = []
        for number, piece in zip(map(int, rest[::2]), rest[1::2], strict=True):
            places.append(SpanPlace(len(ids), number - 1, 0))
            ids += [-number] * layouts[number - 1].sizes[0]
            ids += encode(piece)
        return ids, places

    def chat_encoder(self, codec: Codec, encode: Encode) -> Encode:
        """Start each piece of text with BOS, as Microsoft's processor does."""
        bos = codec.encode("", add_special=True)[:1]

        def with_bos(piece: str) -> list[int]:
            ids = encode(piece)
            return ids if ids[:1] == bos else bos + ids

        return with_bos


_SMOLVLM = ImageSyntax(
    "<image>", "<image>", frames=("<fake_token_around_image>", "<global-img>", "<row_")
)
_GEMMA4 = ImageSyntax("<|image|>", "<|image|>", frames=("<|image>", "<image|>"))
_QWEN_FRAMES = "<|vision_start|>", "<|vision_end|>"
_QWEN = ImageSyntax("<|image_pad|>", "<|image_pad|>", *_QWEN_FRAMES, frames=_QWEN_FRAMES)

# By the model_type in config.json. These are the models whose images kvext can encode.
SYNTAXES: dict[str, ImageSyntax] = {
    "gemma3": ImageSyntax("<start_of_image>", "<image_soft_token>", frames=("<end_of_image>",)),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "idefics3": _SMOLVLM,
    "llava": ImageSyntax("<image>", "<image>", closing="\n"),
    "phi3_v": _NumberedTags("<|image_", ""),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "smolvlm": _SMOLVLM,
}
