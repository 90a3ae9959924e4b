"""Replaying a step's kernels as a CUDA graph."""

from collections.abc import Callable

import torch

from kvext.ops import native
from kvext.ops.native import Kernels


def capture(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs nothing: returns a function that runs what `launch` would have."""
    graph = torch.cuda.CUDAGraph()
    # Thread-local, so that the program's other threads may go on using the GPU meanwhile.
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, None, stream, "thread_local"):
        launch()

    def replay() -> None:
        with torch.cuda.device(device):
            graph.replay()

    return replay


class Replay:
    """The first call launches the kernels plainly, which loads them and sizes the workspace. The
    second captures them, so a shape that comes only once costs no capture."""

    def __init__(self, kernels: Callable[[Kernels], None], device: torch.device) -> None:
        workspace = native.Workspace(device)  # its own, because a graph keeps the address
        self._launch: Callable[[], None] = lambda: kernels(native.queue(device, workspace))
        self._device = device
        self._has_run = False
        self._graph: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._has_run:
            self._graph = self._graph or capture(self._launch, self._device)
            self._graph()
        else:
            self._launch()
            self._has_run = True
