"""Moves pages between a model's pool and a folder, on behalf of the prefix index."""

import hashlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.cache.prefix_index import Extension
from kvext.disk.catalog import Catalog, Place
from kvext.disk.folder import Folder
from kvext.disk.writer import Writer
from kvext.errors import CacheFullError
from kvext.runtime.runtime import Runtime

_MOST_WAITING_BYTES = 256 << 20  # of pages that are copied out of the pool and not yet written
# A file is read and evicted whole, so it is small: at most these bytes, and at most the folder's
# limit divided by this number.
_MOST_FILE_BYTES = 4 << 20
_FILE_DIVISOR = 16
_MOST_WAITING_USES = 64  # Each holds all the keys of a prefix.


@dataclass
class _Write:
    """Pages that are due to be written as one file."""

    extension: Extension
    # Once they are copied out of the pool: their contents, by their keys on disk.
    pages: dict[bytes, NDArray[np.uint8]] | None = None
    namespace: bytes = b""  # the cache's namespace when they were copied


@dataclass
class _Use:
    """A prefix that a row has used, and any files that it found damaged."""

    keys: Sequence[bytes]
    namespace: bytes
    damaged: set[int]


class _Stored:
    """The keys that memory or the disk has. It asks the catalog only about those that it must."""

    def __init__(
        self, in_memory: Container[bytes], on_disk: Callable[[bytes], Place | None]
    ) -> None:
        self._in_memory = in_memory
        self._on_disk = on_disk

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, bytes)
        return key in self._in_memory or self._on_disk(key) is not None


class DiskCache:
    """Writes the pages that the prefix index gains, and gives the index those that it lacks.

    A page is copied out of the pool as soon as it is indexed, so the pool is free to reuse it. If
    the disk has fallen too far behind for that, only its key waits. The page is then looked up by
    that key when its turn comes, and is left out if the pool has evicted it.

    `identity` is a hash of all that the model's K/V depends on.
    """

    def __init__(self, runtime: Runtime, folder: Folder, identity: bytes) -> None:
        self._runtime = runtime
        self._folder = folder
        self._identity = identity
        self._writer: Writer[_Write | _Use] = Writer(folder.warn)
        runtime.rows.index.lower_tier = self

    def n_bytes(self) -> int:
        """Return the size of the whole folder, with the pages of other models and processes."""
        return self._runtime.transactions.run(partial(self._folder.look_up, Catalog.n_bytes)) or 0

    def flush(self) -> None:
        # A signal's handler may call this while its thread holds the model, which the writer needs.
        self._writer.flush(meanwhile=self._copy_if_free)

    # The prefix index calls these two, within a transaction.

    def store(self, extension: Extension) -> None:
        for write in self._as_files(extension):
            self._writer.add(write, self._perform)
        self._copy_waiting()

    def restore(
        self, needed_from: Callable[[Container[bytes]], list[bytes]], prefix: Sequence[bytes]
    ) -> None:
        rows = self._runtime.rows
        namespace = self._namespace()
        damaged: set[int] = set()
        pinned: list[int] = []  # These are held meanwhile, so that no page evicts another.

        def search(catalog: Catalog) -> dict[bytes, Place | None]:
            def on_disk(key: bytes) -> Place | None:
                place = catalog.place(_disk_key(namespace, key))
                return place if place and place.file not in damaged else None

            needed = needed_from(_Stored(rows.index.pages, on_disk))
            return {key: None if key in rows.index.pages else on_disk(key) for key in needed}

        # If a file is damaged, a shorter prefix may need other pages, such as an earlier window.
        while needed := self._folder.look_up(search):
            at_hand = [rows.index.pages[key] for key in needed if key in rows.index.pages]
            rows.collect()
            rows.pool.share(at_hand)
            pinned += at_hand
            places = {key: place for key, place in needed.items() if place}
            try:
                pages = rows.pool.take(len(places))
            except CacheFullError:
                break
            pinned += pages
            self._read(namespace, places, pages)
            failed = {place.file for key, place in places.items() if key not in rows.index.pages}
            if not failed:
                break
            damaged |= failed
        rows.pool.release(pinned)
        used = [key for key in dict.fromkeys([*prefix, *(needed or ())]) if key in rows.index.pages]
        n_waiting = sum(isinstance(task, _Use) for task in self._writer.tasks())
        if damaged or (used and n_waiting < _MOST_WAITING_USES):
            self._writer.add(_Use(used, namespace, damaged), self._perform)

    def _read(self, namespace: bytes, places: dict[bytes, Place], pages: list[int]) -> None:
        """Read each stored page that is intact into one of `pages`, and index it."""
        storage = self._runtime.storage
        keys = {_disk_key(namespace, key): key for key in places}
        targets = dict(zip(places, pages, strict=True))
        for disk_key, contents in self._folder.read({on: places[key] for on, key in keys.items()}):
            key = keys[disk_key]
            storage.write_page(targets[key], torch.from_numpy(contents))
            self._runtime.rows.index.add(key, targets[key])

    def _copy_if_free(self) -> None:
        self._runtime.transactions.run_if_free(self._copy_waiting)

    def _copy_waiting(self) -> None:
        """Copy the pages of the next writes out of the pool, as far as the bound allows."""
        storage = self._runtime.storage
        indexed = self._runtime.rows.index.pages
        namespace = self._namespace()
        writes = [task for task in self._writer.tasks() if isinstance(task, _Write)]
        n_pages = sum(len(write.pages or ()) for write in writes)
        for write in writes:
            if write.pages is None:
                n_pages += len(write.extension.keys)
                # The oldest write is copied whatever its size, or it would block all the others.
                if n_pages * storage.page_bytes > _MOST_WAITING_BYTES and write is not writes[0]:
                    return
                write.namespace = namespace
                write.pages = {
                    _disk_key(namespace, key): storage.read_page(indexed[key]).numpy()
                    for key in write.extension.keys
                    if key in indexed
                }

    def _namespace(self) -> bytes:
        """Return a hash of the model, and of its pages' layout, which can change while it runs."""
        storage = self._runtime.storage
        layout = storage.caches, storage.groups, storage.page_bytes, storage.n_cells
        return hashlib.sha256(self._identity + repr(layout).encode()).digest()

    def _as_files(self, extension: Extension) -> list[_Write | _Use]:
        file_bytes = _MOST_FILE_BYTES
        if self._folder.most_bytes:
            file_bytes = min(file_bytes, self._folder.most_bytes // _FILE_DIVISOR)
        count = max(file_bytes // self._runtime.storage.page_bytes, 1)
        keys, parent, depth = extension
        return [
            _Write(Extension(keys[at : at + count], keys[at - 1] if at else parent, depth + at))
            for at in range(0, len(keys), count)
        ]

    # The writer's thread calls these.

    def _perform(self, task: _Write | _Use) -> bool:
        """Do the task, unless its pages are still in the pool and the model is busy."""
        if isinstance(task, _Write) and task.pages is None:
            self._copy_if_free()
        if isinstance(task, _Use):
            has_failed = self._mark_used(task) is None
        elif task.pages is None:
            return False
        else:
            _, parent, depth = task.extension
            parent = parent and _disk_key(task.namespace, parent)
            has_failed = self._folder.write(task.pages, parent, depth) is None
        if has_failed:  # The others would fail too, perhaps each after a long wait for the lock.
            self._writer.drop_waiting()
        return True

    def _mark_used(self, use: _Use) -> set[bytes] | None:
        """Note the use, and write again the pages that the folder has lost or never got."""
        disk_keys = [_disk_key(use.namespace, key) for key in use.keys]
        lacking = self._folder.mark_used(disk_keys, use.damaged)
        if lacking:
            depths = [depth for depth, key in enumerate(disk_keys) if key in lacking]
            parent = use.keys[depths[0] - 1] if depths[0] else None
            extension = Extension([use.keys[depth] for depth in depths], parent, depths[0])
            self._writer.follow_with(self._as_files(extension))
        return lacking


def _disk_key(namespace: bytes, key: bytes) -> bytes:
    return hashlib.sha256(namespace + key).digest()
