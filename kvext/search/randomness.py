"""A row's own random numbers, so that its tokens do not depend on its neighbours."""

from functools import partial
from typing import Any

import numpy as np

from kvext.checks import checked_int
from kvext.settings import Settings


class RandomStream:
    def __init__(self, seed: Any) -> None:
        self.numbers = np.random.Generator(np.random.PCG64(seed))
        self._n_forks = 0

    @classmethod
    def of_row(cls, random_seed: int, index: int) -> "RandomStream":
        seed = None if random_seed < 0 else random_seed
        return cls(np.random.SeedSequence(seed, spawn_key=[index]))

    def fork(self) -> "RandomStream":
        """Another stream each time. This one goes on as it would have."""
        self._n_forks += 1
        return RandomStream(list(self.state().values()))

    def state(self) -> dict[str, int]:
        pcg = self.numbers.bit_generator.state["state"]
        return {"state": pcg["state"], "inc": pcg["inc"], "n_forks": self._n_forks}

    def resume(self, values: Settings) -> None:
        state, inc, self._n_forks = (
            values.read(key, None, partial(checked_int, key, high=2**128 - 1))
            for key in ("state", "inc", "n_forks")
        )
        bits = self.numbers.bit_generator
        bits.state = {**bits.state, "state": {"state": state, "inc": inc}}
