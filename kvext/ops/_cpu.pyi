from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, dtype

_Records: TypeAlias = tuple[Tensor, tuple[int, int, dtype, bool, bool]]
_Pages: TypeAlias = Tensor | tuple[Tensor, Tensor]  # or int8 codes, and their scales
# Each token's kv_lens, alone or with its kv_ends, seen and seen_starts, as `StepIndices` has them.
_Keys: TypeAlias = Tensor | tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
_States: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]
_Weights: TypeAlias = Tensor | tuple[_Records, _Records, Tensor | None]

BLOCK_INPUTS: int
PANEL_WIDTH: int

def instruction_sets() -> list[str]: ...
def use_openmp(address_of: Callable[[str], int], /) -> bool: ...

class Kernels:
    """The methods that both modules' queues have. This class exists only for type checking."""

    def append(
        self, k_pages: Tensor, v_pages: Tensor, k: Tensor, v: Tensor, slots: Tensor, /
    ) -> None: ...
    def rope_append(
        self,
        k_pages: _Pages,
        v_pages: _Pages,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slots: Tensor,
        rotation: Tensor,
        /,
    ) -> None: ...
    def checked_rope_append(
        self,
        k_pages: _Pages,
        v_pages: _Pages,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slots: Tensor,
        rotation: Tensor,
        overflowed: Tensor,
        /,
    ) -> None: ...
    def compact(self, k_pages: Tensor, v_pages: Tensor, src: Tensor, dst: Tensor, /) -> None: ...
    def attention(
        self,
        out: Tensor,
        lse: Tensor | None,
        q: Tensor,
        k_pages: _Pages,
        v_pages: _Pages,
        page_table: Tensor,
        kv_lens: _Keys,
        kv_starts: Tensor | None,
        rows: Tensor | None,
        scale: float | None,
        window: int,
        sparsity: tuple[int, int, int, int] | None,
        sinks: Tensor | None,
        /,
    ) -> None: ...
    def capped_attention(
        self,
        out: Tensor,
        q: Tensor,
        k_pages: _Pages,
        v_pages: _Pages,
        page_table: Tensor,
        kv_lens: _Keys,
        rows: Tensor | None,
        scale: float,
        window: int,
        score_cap: float,
        /,
    ) -> None: ...
    def norm(
        self,
        out: Tensor,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        residual_scale: float,
        /,
    ) -> None: ...
    def activate(
        self, out: Tensor, x: Tensor, kind: str, limit: float, up: Tensor | None, /
    ) -> None: ...
    def linear(self, out: Tensor, x: Tensor, weights: _Weights, bias: Tensor | None, /) -> None: ...
    def add_linear(
        self, out: Tensor, x: Tensor, weights: _Weights, bias: Tensor | None, mask: Tensor | None, /
    ) -> None: ...
    def expert_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: _Weights,
        bias: Tensor | None,
        experts: Tensor,
        n_experts: int,
        /,
    ) -> None: ...
    def route(
        self, experts: Tensor, weights: Tensor, scores: Tensor, kind: str, jitter: float, /
    ) -> None: ...
    def mix(self, out: Tensor, x: Tensor, weights: Tensor, /) -> None: ...
    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        has_silu: bool,
        states: _States,
        first_cell: int,
        /,
    ) -> None: ...
    def delta_rule(
        self,
        out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        dt: Tensor,
        rates: Tensor,
        biases: Tensor,
        states: _States,
        first_cell: int,
        /,
    ) -> None: ...
    def look_up(self, out: Tensor, weights: _Weights, ids: Tensor, scale: float, /) -> None: ...
    def replay(self, n_threads_or_stream: int, /) -> None: ...

class Queue(Kernels):
    def __init__(
        self, n_threads: int | None, instruction_set: str, attends_in_integers: bool, /
    ) -> None: ...
    def task_counts(self) -> list[int]: ...
    def profile(self, n_threads: int, /) -> list[tuple[str, int, float, float]]:
        """Replay, and return each stage's name, bytes, seconds and seconds of waiting."""
    def fill_panels(self, panels: Tensor, rows: Tensor, /) -> None: ...
    def sum_squares(self, sums: Tensor, rows: Tensor, /) -> None: ...
    def quantize(self, blocks: _Records, rows: Tensor, input_scales: Tensor, /) -> None: ...
    def pack(self, blocks: _Records, codes: Tensor, /) -> None: ...
