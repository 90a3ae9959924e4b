"""Greedy and sampled search."""

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError, checked_int
from kvext.nn.checkpoint import TokenIds
from kvext.runtime.runtime import Logits, Runtime
from kvext.search.options import SearchOptions
from kvext.search.sampling import greedy, sample
from kvext.search.sequence import Sequence


class Search:
    def __init__(self, runtime: Runtime, options: SearchOptions, token_ids: TokenIds) -> None:
        self._runtime = runtime
        self._options = options
        self._ids = token_ids
        self._sequences = [Sequence(runtime.rows)]
        seed = None if options.random_seed < 0 else options.random_seed
        streams = np.random.SeedSequence(seed).spawn(len(self._sequences))
        self._random = [np.random.default_rng(stream) for stream in streams]

    def length(self) -> int:
        return max(map(len, self._sequences))

    def is_done(self) -> bool:
        return all(sequence.stop_reason for sequence in self._sequences)

    def sequence(self, index: int) -> NDArray[np.int32]:
        index = checked_int("index", index, high=len(self._sequences) - 1)
        return np.array(self._sequences[index].tokens, np.int32)

    def next_tokens(self) -> NDArray[np.int32]:
        self._require_tokens("read the next tokens")
        return np.array(
            [s.tokens[-1] if s.next_token is None else s.next_token for s in self._sequences],
            np.int32,
        )

    def logits(self) -> Logits:
        self._require_tokens("read the logits")
        return np.stack(self._logits_of(self._sequences))

    def append(self, tokens: NDArray[np.int32]) -> None:
        [sequence] = self._sequences
        if tokens.size == 0:
            raise InputError("tokens is empty, but must hold at least one id")
        if len(sequence) + tokens.size > self._options.max_length:
            raise InputError(
                f"cannot append {tokens.size} tokens to {len(sequence)}: "
                f"max_length is {self._options.max_length}"
            )
        length, before = len(sequence), (sequence.logits, sequence.stop_reason, sequence.next_token)
        try:
            sequence.extend(tokens.ravel().tolist())
            self._logits_of([sequence])
        except BaseException:
            sequence.truncate(length)
            sequence.logits, sequence.stop_reason, sequence.next_token = before
            raise

    def truncate(self, length: int) -> None:
        if checked_int("length", length) > self.length():
            raise InputError(f"cannot rewind to {length}: the sequence has {self.length()} tokens")
        for sequence in self._sequences:
            sequence.truncate(length)

    def step(self) -> None:
        self._require_tokens("generate")
        [sequence] = self._sequences
        if sequence.stop_reason == "eos":
            return
        options = self._options
        if len(sequence) >= options.max_length:
            raise InputError(f"cannot generate past max_length, which is {options.max_length}")
        [logits] = self._logits_of([sequence])
        if len(sequence.row.tokens) < options.min_length:
            logits = logits.copy()
            logits[list(self._ids.eos)] = -np.inf
        if options.do_sample:
            uniform = self._random[0].random
            token = sample(logits, uniform, options.temperature, options.top_k, options.top_p)
        else:
            token = greedy(logits)
        if token in self._ids.eos:
            sequence.stop_reason, sequence.next_token = "eos", token
        else:
            sequence.extend([token])
            if len(sequence) == options.max_length:
                sequence.stop_reason = "length"

    def _require_tokens(self, action: str) -> None:
        if not all(sequence.row.tokens for sequence in self._sequences):
            raise InputError(f"cannot {action}: the sequence is empty; call append_tokens first")

    def _logits_of(self, sequences: list[Sequence]) -> list[Logits]:
        if stale := [sequence for sequence in sequences if sequence.logits is None]:
            found = self._runtime.last_logits([s.row for s in stale], self._options.chunk_size)
            for sequence, logits in zip(stale, found, strict=True):
                sequence.logits = logits
        return [sequence.logits for sequence in sequences if sequence.logits is not None]
