"""One model's decoder, pages and planner: rows in, logits out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.cache.step import Step
from kvext.errors import CacheFullError, InputError
from kvext.nn.decoder import Decoder
from kvext.runtime.frame import Frame, Shape
from kvext.runtime.layout import PAGE_SIZE, LayerCache
from kvext.runtime.logits import Logits, RowLogits, split_rows
from kvext.runtime.storage import PageStorage
from kvext.runtime.turns import Turns
from kvext.system import forking

_FILL_STEPS, _SHORTEST_FILL = 12, 16
# Without a cap, what the pool may grow by to keep pages that no generator holds: the lesser.
_MOST_IDLE_TOKENS, _MOST_IDLE_BYTES = 4096, 256 << 20
_MOST_IDLE_SNAPSHOTS = 16  # beside those


@dataclass(frozen=True)
class CacheStats:
    used_bytes: int  # pages that live generators hold
    reserved_bytes: int  # all that the pool holds
    computed_tokens: int  # tokens run through the model since it was loaded


class Pace(NamedTuple):
    chunk_size: int = 0  # the most tokens in a step; 0 is the back end's own limit
    between_steps: Callable[[], None] = lambda: None  # may raise, to cancel


class Runtime:
    def __init__(self, decoder: Decoder, most_bytes: int | None, reuses_prefixes: bool) -> None:
        self.architecture = arch = decoder.architecture
        self._decoder = decoder
        caches = {
            index: LayerCache(*arch.kv_caches[index], dtype)
            for index, dtype in decoder.cache_types.items()
        }
        self.storage = storage = PageStorage(
            caches, decoder.n_cells, arch.context_length, decoder.backend, most_bytes
        )
        self.rows = Rows(
            self._pool(most_bytes),
            PAGE_SIZE,
            arch.context_length,
            [group.window for group in storage.groups],
            snapshot_pages=storage.snapshot_pages,
        )
        self._planner = Planner(self.rows, arch.rope.regime_of, reuses_prefixes)
        self._frames: dict[Shape, Frame] = {}  # least recently used first
        self._n_pages_recorded = 0
        shape = decoder.backend.most_replayed_tokens, arch.vocab_size
        self._replay_logits = torch.empty(shape, dtype=torch.float32, device=decoder.backend.device)
        self._computed_tokens = 0
        self.lock = forking.new_lock()
        self._turns = Turns(self.lock)
        self._is_busy = self._needs_repair = False

    def _pool(self, most_bytes: int | None) -> PagePool:
        storage, backend = self.storage, self._decoder.backend
        n_idle = min(
            _MOST_IDLE_TOKENS // PAGE_SIZE * len(storage.groups),
            _MOST_IDLE_BYTES // storage.page_bytes,
        )
        n_idle += _MOST_IDLE_SNAPSHOTS * storage.snapshot_pages
        capacity, limit = storage.most_pages, "max_cache_bytes"
        room = backend.room_for_pages(most_bytes)
        if room.n_bytes // storage.page_bytes < capacity:
            capacity, limit = room.n_bytes // storage.page_bytes, room.limit
        if backend.is_host and most_bytes is None and capacity:
            storage.grow(1)  # takes the address space now, so that the next model sees what is left
        return PagePool(storage, capacity, n_idle if most_bytes is None else capacity, limit)

    def keep_idle(self, n_tokens: int) -> None:
        """Let the pool keep that many tokens for reuse, within a quarter of its capacity."""
        pool = self.rows.pool
        n_pages = self.rows.entries_for(n_tokens) + n_tokens // 256 * self.rows.snapshot_pages
        pool.most_idle = max(pool.most_idle, min(n_pages, pool.capacity // 4))

    def __reduce__(self) -> NoReturn:
        # A copy would write to every page of the block, which is as large as the machine's memory.
        raise TypeError("a kvext model or generator cannot be copied or pickled: make another")

    @contextlib.contextmanager
    def exclusive(
        self, undo: Callable[[], None] = lambda: None, owner: object = None
    ) -> Iterator[bool]:
        """Held around every use of the rows. Whatever is raised inside, no page leaks. It yields
        whether this is the thread's outermost use.

        Other threads get in between a long call's steps, but none with the same `owner`.
        """
        with self._turns.taken(owner), self._decoder.backend.in_order():
            was_busy, n_taken = self._is_busy, self.rows.pool.n_taken
            try:
                self._is_busy = True
                if self._needs_repair and not was_busy:
                    self._repair()
                yield not was_busy
            except GeneratorExit:
                # Ctrl-C struck before this context was left, and Python is now collecting it.
                # Later calls may have run since, which an undo would take back too.
                raise
            except BaseException as error:
                # A refusal before any page was taken leaves the counts right. Rebuilding them
                # would take as long as all the rows that are alive.
                is_refusal = isinstance(error, InputError | CacheFullError)
                is_sound = (
                    is_refusal and n_taken == self.rows.pool.n_taken and not self._needs_repair
                )
                self._needs_repair = True  # in case the undo is cut short too
                undo()
                self._needs_repair = not is_sound
                if not is_sound:
                    self._repair()
                raise
            finally:
                self._is_busy = was_busy

    def _give_way(self) -> None:
        if self._turns.is_wanted:
            try:
                self._is_busy = False
                self._turns.give_way()
            finally:
                self._is_busy = True
            if self._needs_repair:  # another thread's call was cut short meanwhile
                self._repair()

    def _repair(self) -> None:
        self.rows.repair()
        self._needs_repair = False

    @contextlib.contextmanager
    def if_free(self) -> Iterator[bool]:
        """For a thread that holds another model, and so must not wait for this one."""
        is_free = self.lock.acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self.lock.release()

    def discard(self, rows: Iterable[Row]) -> None:
        """Free their pages now. A finaliser may ask in the middle of a step, and then it waits
        for their collection."""
        with self._turns.taken():
            if not self._is_busy:
                with self.exclusive():
                    for row in rows:
                        self.rows.uncache(row, 0)

    def release_cache(self) -> None:
        with self.exclusive():
            self._frames.clear()
            self.rows.release_unused()

    def stats(self) -> CacheStats:
        with self.exclusive():
            self.rows.collect()
            pool, storage = self.rows.pool, self.storage
            n_held = pool.n_pages if self._decoder.backend.is_host else len(storage.block)
            return CacheStats(
                pool.n_used * storage.page_bytes, n_held * storage.page_bytes, self._computed_tokens
            )

    def logits(
        self, wanted: Mapping[Row, int], pace: Pace, once: bool = False
    ) -> dict[Row, list[RowLogits]]:
        """For each row, the logits [vocab_size] that follow that many of its last tokens.

        With `once`, only those that a single step reaches.
        """
        found: list[list[RowLogits]] = [[] for _ in wanted]
        with self.exclusive(), torch.inference_mode():
            for targets, logits in self._heads(wanted, pace, once, hidden=False):
                for target, row in zip(targets, split_rows(logits), strict=True):
                    found[target].append(row)
        return dict(zip(wanted, found, strict=True))

    def fill(self, places: Mapping[Row, Sequence[Logits]], pace: Pace, hidden: bool) -> None:
        """Writes to each place the logits of one of its row's last tokens or, with `hidden`, the
        final normed state. Steps are short enough that their own results take little memory."""
        wanted = {row: len(own) for row, own in places.items()}
        most = max(sum(wanted.values()) // _FILL_STEPS, _SHORTEST_FILL)
        pace = pace._replace(chunk_size=min(pace.chunk_size or most, most))
        due = [iter(own) for own in places.values()]
        with self.exclusive(), torch.inference_mode():
            for targets, logits in self._heads(wanted, pace, once=False, hidden=hidden):
                for target, values in zip(targets, logits.cpu().numpy(), strict=True):
                    next(due[target])[:] = values

    def chunk_size(self, asked: int) -> int:
        """The most tokens in a step. 0 asks for the back end's own limit."""
        most = self._decoder.backend.chunk_size
        return min(asked or most, most)

    def wait(self) -> None:
        """Until the device has computed all that was asked for: `logits` need not wait."""
        self._decoder.backend.wait()

    def log_probabilities(
        self, followers: Mapping[Row, Sequence[int]], pace: Pace
    ) -> dict[Row, list[float]]:
        """Of a token to follow each of each row's last tokens, a step's logits at a time."""
        found: list[list[float]] = [[] for _ in followers]
        due = [iter(tokens) for tokens in followers.values()]
        with self.exclusive(), torch.inference_mode():
            wanted = {row: len(tokens) for row, tokens in followers.items()}
            for targets, logits in self._heads(wanted, pace, once=False, hidden=False):
                ids = torch.tensor(
                    [[next(due[target])] for target in targets], device=logits.device
                )
                values = logits.log_softmax(1).gather(1, ids)[:, 0].tolist()
                for target, value in zip(targets, values, strict=True):
                    found[target].append(value)
        return dict(zip(followers, found, strict=True))

    def _heads(
        self, wanted: Mapping[Row, int], pace: Pace, once: bool, hidden: bool
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        for step in self._planner.steps(
            wanted, self.chunk_size(pace.chunk_size), once, self._give_way
        ):
            pace.between_steps()
            step.wants_hidden = hidden
            if (logits := self._run(step)) is not None:
                yield step.logit_targets, logits

    def _run(self, step: Step) -> torch.Tensor | None:
        if self._n_pages_recorded != len(self.storage.block):  # the pages have moved
            self._frames.clear()
            self._n_pages_recorded = len(self.storage.block)
        backend = self._decoder.backend
        size = backend.replay_size(step.segments)
        replayed = size is not None
        # On a GPU, running each adapter on every token costs less than recording each arrangement.
        masks_adapters = replayed and not backend.is_host
        shape = Shape.of(step, size or len(step.tokens), masks_adapters)
        frame = self._frames.pop(shape, None) if replayed else None
        shared_logits = self._replay_logits if replayed else None
        frame = frame or Frame(self._decoder, shape, self.storage, shared_logits)
        logits = frame.run(step, self.storage)
        if replayed:
            self._frames[shape] = frame
            if len(self._frames) > backend.most_recordings:
                del self._frames[next(iter(self._frames))]
        self._computed_tokens += len(step.tokens)
        return logits
