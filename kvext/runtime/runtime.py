"""One model's decoder, pages and planner: rows in, logits out."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.rows import Row, Rows
from kvext.nn.decoder import Decoder
from kvext.runtime.frame import Frame, Shape
from kvext.runtime.logits import RowLogits, split_rows
from kvext.runtime.storage import PAGE_SIZE, PageStorage
from kvext.step import Step

_MOST_FRAMES = 16


@dataclass(frozen=True)
class CacheStats:
    used_bytes: int  # pages that live generators hold
    reserved_bytes: int  # all that the pool holds
    computed_tokens: int  # tokens run through the model since it was loaded


class Runtime:
    def __init__(self, decoder: Decoder) -> None:
        self.architecture = decoder.architecture
        self._decoder = decoder
        self._storage = PageStorage(decoder.architecture, decoder.backend)
        self.rows = Rows(PagePool(self._storage), PAGE_SIZE)
        self._planner = Planner(self.rows, decoder.architecture.rope.regime_of)
        self._frames: dict[Shape, Frame] = {}  # least recently used first
        self._n_pages_recorded = 0
        self._computed_tokens = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> NoReturn:
        # A copy would write to every page of the block, which is as large as the machine's memory.
        raise TypeError("a kvext model or generator cannot be copied or pickled: make another")

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Held around every use of the rows. Whatever is raised inside, no page leaks."""
        with self._lock:
            try:
                yield
            except BaseException:
                self.rows.repair()
                raise

    def stats(self) -> CacheStats:
        with self.exclusive():
            self.rows.collect()
            pool, storage = self.rows.pool, self._storage
            n_held = pool.n_pages if self._decoder.backend.is_host else len(storage.block)
            return CacheStats(
                pool.n_used * storage.page_bytes, n_held * storage.page_bytes, self._computed_tokens
            )

    @torch.inference_mode()
    def logits(
        self, wanted: Mapping[Row, int], chunk_size: int, between_steps: Callable[[], None]
    ) -> dict[Row, list[RowLogits]]:
        """For each row, the logits [vocab_size] that follow that many of its last tokens.

        `between_steps` may raise to cancel. A `chunk_size` of 0 is the back end's own.
        """
        backend = self._decoder.backend
        found: list[list[RowLogits]] = [[] for _ in wanted]
        chunk_size = min(chunk_size or backend.chunk_size, backend.chunk_size)
        for step in self._planner.steps(wanted, chunk_size):
            between_steps()
            hidden = self._run(step)
            if step.logit_index:
                if len(step.logit_index) < len(hidden):
                    hidden = hidden[step.logit_index]
                logits = self._decoder.head(backend.queue(), hidden)
                rows = split_rows(logits, finds_best=not backend.is_host)
                for target, row_logits in zip(step.logit_targets, rows, strict=True):
                    found[target].append(row_logits)
        return dict(zip(wanted, found, strict=True))

    def _run(self, step: Step) -> torch.Tensor:
        if self._n_pages_recorded != len(self._storage.block):  # the pages have moved
            self._frames.clear()
            self._n_pages_recorded = len(self._storage.block)
        size = (
            self._decoder.backend.replay_size(step.segments)
            if self._decoder.is_replayable
            else None
        )
        shape, replayed = Shape.of(step, size or len(step.tokens)), size is not None
        frame = (self._frames.pop(shape, None) if replayed else None) or Frame(self._decoder, shape)
        hidden = frame.run(step, self._storage, replayed)
        if replayed:
            self._frames[shape] = frame
            if len(self._frames) > _MOST_FRAMES:
                del self._frames[next(iter(self._frames))]
        self._computed_tokens += len(step.tokens)
        return hidden
