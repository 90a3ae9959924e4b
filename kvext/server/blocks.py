"""Groups a reply's parts into the blocks in which `/v1/responses` and `/v1/messages` send it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvext.text.reply_scanner import Part


@dataclass
class Block:
    """Holds a run of reasoning, a run of content, or one call."""

    index: int
    first: Part  # This gives the block's kind and, for a call, its name and id.
    text: str = ""  # For a call, this is the JSON text of its arguments.

    @property
    def kind(self) -> str:
        return self.first.kind


Change = tuple[Literal["start", "delta", "stop"], Block, str]  # The string is a delta's text.


def add_parts(blocks: list[Block], parts: list[Part], is_last: bool) -> Iterator[Change]:
    """Add the parts to a reply's blocks, and yield each change as it is made."""
    for part in parts:
        goes_on = blocks and part.kind != "call" and part.kind in (blocks[-1].kind, "arguments")
        if not goes_on:
            if blocks:
                yield "stop", blocks[-1], ""
            blocks.append(Block(len(blocks), part))
            yield "start", blocks[-1], ""
        if part.kind != "call":
            blocks[-1].text += part.text
            yield "delta", blocks[-1], part.text
    if is_last and blocks:
        yield "stop", blocks[-1], ""
