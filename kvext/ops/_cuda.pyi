from collections.abc import Callable

from torch import Tensor

from kvext.ops._cpu import Kernels

BUILD: str

class Queue(Kernels):
    def __init__(
        self, device: int, stream: int, tensor_cores: bool, allocate: Callable[[int], Tensor], /
    ) -> None: ...
