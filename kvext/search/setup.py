"""What stays fixed for the life of a search."""

from dataclasses import dataclass

from kvext.errors import InputError
from kvext.nn.checkpoint import TokenIds
from kvext.runtime.runtime import Runtime
from kvext.search.guidance import Grammar
from kvext.search.options import SearchOptions
from kvext.search.speculation import Speculation


@dataclass(frozen=True)
class Setup:
    runtime: Runtime
    ids: TokenIds
    options: SearchOptions
    grammar: Grammar | None
    speculation: Speculation

    def __post_init__(self) -> None:
        self.options.check_together()
        if self.speculation and self.options.num_beams > 1:
            raise InputError(
                f"num_beams is {self.options.num_beams}, but speculation needs one beam"
            )
