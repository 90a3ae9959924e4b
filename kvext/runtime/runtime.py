"""One model's decoder, pages and planner: rows in, logits out."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.cache.step import Step
from kvext.errors import CacheFullError
from kvext.nn.decoder import Decoder
from kvext.runtime import widening
from kvext.runtime.frame import Frame, Shape
from kvext.runtime.layout import PAGE_SIZE, layer_caches
from kvext.runtime.logits import Logits, Results, RowLogits, on_host
from kvext.runtime.observer import UNOBSERVED, Observer
from kvext.runtime.storage import PageStorage
from kvext.runtime.transactions import Transactions

# `fill` takes about this many steps, so that one step's results are small beside the whole.
_FILL_STEPS = 12
_SHORTEST_FILL_STEP = 16  # tokens
# Without a cap, the pool grows to keep pages that no row holds only up to this share of the memory
# that is available to it. That is measured again each time the pool has handed out so many bytes.
_IDLE_SHARE = 0.25
_BYTES_BETWEEN_MEASUREMENTS = 16 << 20


@dataclass(frozen=True)
class CacheStats:
    """Says how much memory the page pool takes, and how much the model has computed."""

    used_bytes: int  # pages that live generators hold
    reserved_bytes: int  # all that the pool holds
    computed_tokens: int  # tokens run through the model since it was loaded
    disk_bytes: int = 0  # all that the cache in `cache_dir` holds, of any model and process


class Chunking(NamedTuple):
    """Says how the tokens of one call are split into forward passes, and who sees those."""

    size: int = 0  # the most tokens in a pass; 0 is the back end's own limit
    before_pass: Callable[[], object] = lambda: None  # It may raise, to cancel the call.
    stops_after_one: bool = False
    observer_of: Callable[[Step], Observer] | None = None
    # It is called if the passes start again, after which an observer sees the same tokens again.
    on_restart: Callable[[], object] = lambda: None


class _LayoutChangedError(Exception):
    """Layers were widened in the middle of a call, so its plan no longer holds."""


class Runtime:
    """Runs the planner's steps through the decoder. Its rows are used only in a transaction."""

    def __init__(self, decoder: Decoder, most_bytes: int | None, reuses_prefixes: bool) -> None:
        self.architecture = arch = decoder.architecture
        self.decoder = decoder
        caches = layer_caches(arch, decoder.cache_types)
        self.storage = storage = PageStorage(
            caches, decoder.n_cells, arch.context_length, decoder.backend, most_bytes
        )
        self.rows = Rows(
            self._pool(most_bytes),
            PAGE_SIZE,
            arch.context_length,
            [group.window for group in storage.groups],
            snapshot_pages=storage.snapshot_pages,
            image_rule=arch.image_rule,
        )
        self._planner = Planner(self.rows, arch.rope.regime_of, reuses_prefixes)
        self._frames: dict[Shape, Frame] = {}  # least recently used first
        self._n_pages_recorded = 0
        shape = decoder.backend.most_replayed_tokens, arch.vocab_size
        self._replay_logits = torch.empty(shape, dtype=torch.float32, device=decoder.backend.device)
        self._computed_tokens = 0
        # Whether each pass is followed by a look at the overflow flags. On a GPU that is a wait, so
        # it is turned off where the weights rule an overflow out.
        self.watches_overflow = True
        # The pool's count of pages taken at which the available memory is next measured.
        self._next_measurement = 0 if most_bytes is None else math.inf
        self.transactions = Transactions(self.rows, decoder.backend)

    def _pool(self, most_bytes: int | None) -> PagePool:
        storage = self.storage
        backend = self.decoder.backend
        capacity = storage.most_pages
        limit = "max_cache_bytes"
        room = backend.room_for_pages(most_bytes)
        if room.n_bytes // storage.page_bytes < capacity:
            capacity = room.n_bytes // storage.page_bytes
            limit = room.limit
        if most_bytes is not None:
            return PagePool(storage, capacity, capacity, limit)
        if backend.is_host and capacity:
            storage.grow(1)  # Take the address space now, so that the next model sees what is left.
        return PagePool(storage, capacity, int(capacity * _IDLE_SHARE), limit)

    def _limit_idle_pages(self) -> None:
        """Set how many idle pages the pool may grow to keep, from the memory that is available now.

        Several models or processes on one machine thus each leave room for the others.
        """
        pool = self.rows.pool
        page_bytes = self.storage.page_bytes
        n_pages = self._n_pages_held() + self.decoder.backend.available_bytes() // page_bytes
        pool.most_idle = int(min(n_pages, pool.capacity) * _IDLE_SHARE)
        self._next_measurement = pool.n_taken + _BYTES_BETWEEN_MEASUREMENTS // page_bytes

    def _n_pages_held(self) -> int:
        """Return how many pages take memory. On the host, one takes none until it is first used."""
        return self.rows.pool.n_pages if self.decoder.backend.is_host else self.storage.n_pages

    def __reduce__(self) -> NoReturn:
        # A copy would write to every page of the block, which is as large as the machine's memory.
        raise TypeError("a kvext model or generator cannot be copied or pickled: make another")

    def discard(self, rows: Iterable[Row]) -> None:
        """Free those rows' pages now.

        A finaliser may call this in the middle of a step. The pages are then left alone, and are
        freed when the rows are collected.
        """

        def pause_all() -> None:
            for row in rows:
                self.rows.pause(row)

        if not self.transactions.is_inside:
            self.transactions.run(pause_all)

    def release_cache(self) -> None:
        def release() -> None:
            self._frames.clear()
            self.rows.release_unused()

        self.transactions.run(release)

    def widen(self, layers: Collection[int]) -> None:
        """Give those float16 layers float32 K/V from now on. This must run in a transaction."""
        self._frames.clear()
        widening.widen(self.rows, self.storage, layers)

    def stats(self) -> CacheStats:
        return self.transactions.run(self._stats)

    def _stats(self) -> CacheStats:
        self.rows.collect()
        pool = self.rows.pool
        page_bytes = self.storage.page_bytes
        n_held = self._n_pages_held()
        return CacheStats(pool.n_used * page_bytes, n_held * page_bytes, self._computed_tokens)

    def logits(self, wanted: Mapping[Row, int], chunking: Chunking) -> dict[Row, list[RowLogits]]:
        """Return the logits that follow each of each row's last `wanted[row]` tokens.

        If the chunking stops after one pass, a row gets only those that the pass reaches.
        """
        found: list[list[RowLogits]] = [[] for _ in wanted]

        def collect(targets: list[int], logits: Results) -> None:
            # A strict zip would read past an array's end, where NumPy raises, which is slow.
            for target, row_logits in zip(targets, logits, strict=False):
                found[target].append(RowLogits(row_logits))

        self.forward(wanted, chunking, collect)
        return dict(zip(wanted, found, strict=True))

    def fill(
        self, places: Mapping[Row, Sequence[Logits]], chunking: Chunking, hidden: bool
    ) -> None:
        """Write into each place the logits of one of its row's last tokens.

        With `hidden`, write that token's final normed state instead.
        """
        wanted = {row: len(own) for row, own in places.items()}
        most = max(sum(wanted.values()) // _FILL_STEPS, _SHORTEST_FILL_STEP)
        chunking = chunking._replace(size=min(chunking.size or most, most))
        unfilled = [iter(own) for own in places.values()]

        def write(targets: list[int], results: Results) -> None:
            for target, values in zip(targets, on_host(results), strict=True):
                next(unfilled[target])[:] = values

        self.forward(wanted, chunking, write, hidden)

    def forward(
        self,
        wanted: Mapping[Row, int],
        chunking: Chunking,
        on_results: Callable[[list[int], Results], None],
        hidden: bool = False,
    ) -> None:
        """Run what the rows lack for the logits of their last `wanted[row]` tokens.

        After each pass, `on_results` gets that pass's logits, [n, vocab_size], and for each of them
        the index of its row in `wanted`. After a CacheFullError, the caller may try again.

        If K/V overflows float16, its layer is widened and the rows are computed again.
        """
        given: list[int] = []  # the target of each logit that `on_results` has had
        # After a restart: for each target, how many of those logits must still be skipped.
        repeats: Counter[int] | None = None

        def give(targets: list[int], results: Results) -> None:
            if repeats:
                targets, results = _without_repeats(targets, results, repeats)
            if targets:
                given.extend(targets)
                on_results(targets, results)

        while True:
            try:
                return self._attempt(wanted, chunking, give, hidden)
            except _LayoutChangedError:
                repeats = Counter(given)
                chunking.on_restart()

    def _attempt(
        self,
        wanted: Mapping[Row, int],
        chunking: Chunking,
        on_results: Callable[[list[int], Results], None],
        hidden: bool,
    ) -> None:
        n_pages_taken = self.rows.pool.n_taken
        if n_pages_taken >= self._next_measurement:
            self._limit_idle_pages()
        steps = self._planner.steps(
            wanted,
            self.chunk_size(chunking.size),
            chunking.stops_after_one,
            self._let_others_in,
        )
        try:
            for step in steps:
                chunking.before_pass()
                step.wants_hidden = hidden
                observer = chunking.observer_of(step) if chunking.observer_of else UNOBSERVED
                results = self._run(step, observer)
                # The planner has not yet counted this step's K/V as cached, nor indexed it.
                if self.watches_overflow and (layers := self.storage.overflow_flags.take()):
                    self.widen(layers)
                    raise _LayoutChangedError
                if results is not None:
                    on_results(step.logit_targets, results)
        except CacheFullError:
            if n_pages_taken != self.rows.pool.n_taken:
                self.rows.repair()  # Give back what the refused step had already reserved.
            raise

    def logits_of(self, states: torch.Tensor, row: Row) -> torch.Tensor:
        """Return the logits for the final normed states of some of the row's tokens."""
        return self.decoder.logits_of(states, row.adapter)

    def _let_others_in(self) -> None:
        caches = self.storage.caches
        self.transactions.let_others_in()
        if self.storage.caches is not caches:
            raise _LayoutChangedError

    def chunk_size(self, asked: int) -> int:
        """Return the most tokens in a pass. 0 asks for the back end's own limit."""
        most = self.decoder.backend.chunk_size
        return min(asked or most, most)

    def wait(self) -> None:
        """Wait until the device has computed all that was asked for, which `logits` does not."""
        self.decoder.backend.wait()

    def _run(self, step: Step, observer: Observer) -> Results | None:
        if self._n_pages_recorded != self.storage.n_pages:
            self._frames.clear()  # The pages have moved, and the recordings point at the old ones.
            self._n_pages_recorded = self.storage.n_pages
        backend = self.decoder.backend
        # A recording is causal, so it cannot serve tokens that see later ones.
        # Nor can it stop at each layer for an observer.
        size = (
            None if step.image_ends or observer.on_queries else backend.replay_size(step.segments)
        )
        replayed = size is not None
        # On a GPU, running each adapter on every token costs less than recording each arrangement.
        masks_adapters = replayed and not backend.is_host
        shape = Shape.of(step, size or len(step.tokens), masks_adapters)
        frame = self._frames.pop(shape, None) if replayed else None
        shared_logits = self._replay_logits if replayed else None
        frame = frame or Frame(self.decoder, shape, self.storage, shared_logits)
        logits = frame.run(step, self.storage, observer)
        if replayed:
            self._frames[shape] = frame
            if len(self._frames) > backend.most_recordings:
                del self._frames[next(iter(self._frames))]
        self._computed_tokens += len(step.tokens)
        return logits


def _without_repeats(
    targets: list[int], results: Results, repeats: Counter[int]
) -> tuple[list[int], Results]:
    """Leave out each target's first `repeats[target]` results, and count those off."""
    kept = []
    for index, target in enumerate(targets):
        if repeats[target]:
            repeats[target] -= 1
        else:
            kept.append(index)
    return [targets[index] for index in kept], results[kept]
