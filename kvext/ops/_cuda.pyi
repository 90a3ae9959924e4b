from collections.abc import Callable

from torch import Tensor

from kvext.ops._cpu import Kernels

BUILD: str

def driver_version() -> int: ...
def runtime_version() -> int: ...

class Queue(Kernels):
    def __init__(
        self,
        stream: int | None,
        device: int,
        fast_paths: tuple[bool, bool, bool, bool],
        workspace: Callable[[int], int],
        counter: int,
        /,
    ) -> None: ...
    def choose(self, results: Tensor, logits: Tensor, rules: Tensor, masks: Tensor, /) -> None: ...
    @property
    def n_launches(self) -> int: ...
    @property
    def has_graph(self) -> bool: ...
