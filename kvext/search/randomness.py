"""A row's own random numbers, so that its tokens do not depend on its neighbours."""

from functools import partial
from typing import Any

import numpy as np

from kvext.checks import checked_int
from kvext.record import UndoLog
from kvext.settings import Settings


def _set_state(bits: np.random.BitGenerator, state: Any) -> None:
    bits.state = state


class RandomStream:
    """Wraps a PCG64 generator that can be forked, saved and put back."""

    def __init__(self, seed: Any) -> None:
        self.numbers = np.random.Generator(np.random.PCG64(seed))
        self._n_forks = 0

    @classmethod
    def of_row(cls, random_seed: int, index: int) -> "RandomStream":
        seed = None if random_seed < 0 else random_seed
        return cls(np.random.SeedSequence(seed, spawn_key=[index]))

    def fork(self) -> "RandomStream":
        """Return a different stream each time. This one goes on as it would have."""
        self._n_forks += 1
        return RandomStream(list(self.state().values()))

    def log_undo(self, log: UndoLog) -> None:
        bits = self.numbers.bit_generator
        log.append((_set_state, bits, bits.state))

    def state(self) -> dict[str, int]:
        pcg = self.numbers.bit_generator.state["state"]
        return {"state": pcg["state"], "inc": pcg["inc"], "n_forks": self._n_forks}

    def resume(self, values: Settings) -> None:
        def read(key: str) -> int:
            return values.read(key, None, partial(checked_int, key, high=2**128 - 1))

        bits = self.numbers.bit_generator
        bits.state = {**bits.state, "state": {"state": read("state"), "inc": read("inc")}}
        self._n_forks = read("n_forks")
