"""A cache's folder: safetensors files of pages, and the catalog that lists them.

SQLite's lock on the catalog also guards the files: only its holder creates or removes one. A reader
opens a file without any lock, and checks each page that it finds there.

Each operation opens the catalog anew. So no connection crosses a fork, and none outlives a folder
that somebody deletes. The catalog has a rollback journal and nothing is mapped into memory, because
a mapped file that is cut short would crash the process.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import sqlite3
import stat
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from kvext.checks import checked_int, checked_path
from kvext.disk.catalog import Catalog, Place
from kvext.errors import InputError, shown
from kvext.system import files, forking

T = TypeVar("T")

LEAST_BYTES = 1 << 16  # the lowest limit, which leaves the catalog enough room
_SHARE_OF_FREE_SPACE = 0.1  # the default limit
_OWN_FOLDER = "kvext-cache"
_CATALOG = "catalog.sqlite"
_PAGE_FILE = re.compile(r"pages-[0-9]{12}\.safetensors")
# The seconds to wait for another process's lock. A reader holds up a request, so it waits less.
_READER_WAIT = 1.0
_WRITER_WAIT = 5.0
# Beside SQLite's own errors, a damaged catalog can give values of the wrong type, number or size.
_FAULTS = (OSError, sqlite3.Error, TypeError, ValueError, OverflowError)
# These errors say that the catalog is out of reach, and not that it is damaged.
_OUT_OF_REACH = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
}

# A fork waits for this lock, or the child would inherit SQLite's record of a lock that it does not
# hold. Never take it within a model's transaction: a fork waits for that too, and could deadlock.
_fork_lock = forking.new_lock()
_log = logging.getLogger("kvext.disk")


class Folder:
    """Stores pages by their keys, in a subfolder of `cache_dir`. No fault of the disk raises."""

    def __init__(self, cache_dir: Path, most_bytes: int | None) -> None:
        self.path = cache_dir / _OWN_FOLDER
        self.most_bytes = most_bytes
        self._has_warned = False
        self._was_locked = False  # whether the last look-up gave up on another process's lock

    # Reading. Call these within a model's transaction.

    def look_up(self, search: Callable[[Catalog], T]) -> T | None:
        """Return the result of `search`, or None if the catalog cannot be read.

        A wait holds up all the model's calls. So after one that was in vain, no look-up waits
        again until the lock has been seen to be free.
        """
        wait = 0 if self._was_locked else _READER_WAIT
        self._was_locked = False
        try:
            files.check_private_folder(self.path)
            return self._transaction(search, wait, writes=False)
        except _FAULTS as error:
            self._was_locked = _sqlite_code(error) == sqlite3.SQLITE_BUSY
            return None

    def read(self, places: Mapping[bytes, Place]) -> Iterator[tuple[bytes, NDArray[np.uint8]]]:
        """Yield each of those pages that is intact, with its key. Each file is read once."""
        by_file: dict[tuple[int, int], list[bytes]] = {}
        for key, place in places.items():
            by_file.setdefault((place.file, place.file_bytes), []).append(key)
        for (file, n_bytes), keys in by_file.items():
            pages = self._pages_in(file, n_bytes)
            for key in keys:
                page = pages.get(key.hex())
                if page is not None and _checksum(key, page) == places[key].checksum:
                    yield key, page

    def _pages_in(self, file: int, n_bytes: int) -> dict[str, NDArray[np.uint8]]:
        if not self._is_whole(file, n_bytes):
            return {}
        try:
            contents = self._path_of(file).read_bytes()
            tensors = safetensors.deserialize(contents)  # type: ignore[no-untyped-call]
        except (OSError, safetensors.SafetensorError):
            return {}
        return {name: np.frombuffer(tensor["data"], np.uint8) for name, tensor in tensors}

    # Writing. Call these outside any model's transaction. Each gives None if the disk fails it.

    def write(
        self, pages: Mapping[bytes, NDArray[np.uint8]], parent: bytes | None, depth: int
    ) -> bool | None:
        """Store those of the pages that are new, as one file, and return whether it was kept.

        They follow the page `parent`, and `depth` says how far into their prefix they lie.
        """
        checksums = {key: _checksum(key, page) for key, page in pages.items()}

        def add(catalog: Catalog) -> bool:
            stored = self._stored(catalog, pages)
            new = {key: checksums[key] for key in pages if key not in stored}
            if not new:
                return False
            contents = safetensors.numpy.save({key.hex(): pages[key] for key in new})
            file = catalog.next_file()
            catalog.add_file(len(contents), new, parent, depth)
            if file in self._evict(catalog, n_unwritten=len(contents)):
                return False
            with files.open_movable(self._path_of(file), is_new=True) as stream:
                stream.write(contents)
            return True

        return self._change(add)

    def mark_used(self, keys: Collection[bytes], damaged: Iterable[int]) -> set[bytes] | None:
        """Remove the damaged files, note that those pages were used, and return those it lacks."""

        def mark(catalog: Catalog) -> set[bytes]:
            self._remove(catalog, damaged)
            stored = self._stored(catalog, keys)
            catalog.mark_used({place.file for place in stored.values()})
            return set(keys) - stored.keys()

        return self._change(mark)

    def digest(self, stamp: bytes) -> bytes | None:
        """Return the hash that was recorded for a checkpoint's file, by the file's stamp."""
        with _fork_lock:
            return self.look_up(lambda catalog: catalog.digest(stamp))

    def add_digest(self, stamp: bytes, digest: bytes) -> None:
        self._change(lambda catalog: catalog.add_digest(stamp, digest))

    def open(self) -> None:
        """Create the folder, or clear up after a process that was killed, and apply the limit."""
        self._change(lambda catalog: None)

    def warn(self, cause: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("kvext: cannot write to the cache in %s: %s", self.path, cause)

    def _change(self, work: Callable[[Catalog], T]) -> T | None:
        """Do the work under the catalog's lock. Start afresh if the catalog is damaged."""
        with _fork_lock:
            try:
                try:
                    return self._change_once(work)
                except _FAULTS as error:
                    if not _is_damage(error):
                        raise
                for name in _CATALOG, f"{_CATALOG}-journal":
                    (self.path / name).unlink(missing_ok=True)
                return self._change_once(work)
            except _FAULTS as error:
                self.warn(error)
                return None

    def _change_once(self, work: Callable[[Catalog], T]) -> T:
        def guarded(catalog: Catalog) -> T:
            # A writer that was killed has left at most one file that the catalog does not list.
            unlisted = self._path_of(catalog.next_file())
            unlisted.unlink(missing_ok=True)
            try:
                result = work(catalog)
            except OSError:  # as on a full disk, which has no room to spare for half a file
                unlisted.unlink(missing_ok=True)
                raise
            self._evict(catalog)
            return result

        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        files.check_private_folder(self.path)
        with contextlib.suppress(FileExistsError):  # SQLite would let everyone read a new file.
            files.open_movable(self.path / _CATALOG, is_new=True).close()
        return self._transaction(guarded, _WRITER_WAIT, writes=True)

    def _transaction(self, work: Callable[[Catalog], T], wait: float, writes: bool) -> T:
        address = f"{(self.path / _CATALOG).as_uri()}?mode=rw"  # This mode creates no file.
        connection = sqlite3.connect(address, timeout=wait, isolation_level=None, uri=True)
        # Ctrl-C could cut a context manager's exit short, and leave the catalog locked.
        try:
            catalog = Catalog(connection)
            if writes:
                catalog.prepare_to_write()
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            if writes and catalog.create_if_empty():
                self._remove_all_pages()
            catalog.check_version()
            result = work(catalog)
            connection.execute("COMMIT")
            return result
        finally:
            connection.close()

    def _stored(self, catalog: Catalog, keys: Iterable[bytes]) -> dict[bytes, Place]:
        """Return the places of those pages that are stored. Forget the files that have gone."""
        places = {key: place for key in keys if (place := catalog.place(key))}
        sizes = {place.file: place.file_bytes for place in places.values()}
        gone = {file for file, n_bytes in sizes.items() if not self._is_whole(file, n_bytes)}
        self._remove(catalog, gone)
        return {key: place for key, place in places.items() if place.file not in gone}

    def _remove(self, catalog: Catalog, files: Iterable[int]) -> None:
        for file in files:
            catalog.remove_file(file)
            self._path_of(file).unlink(missing_ok=True)

    def _evict(self, catalog: Catalog, n_unwritten: int = 0) -> Collection[int]:
        """Apply the limit. The catalog lists `n_unwritten` bytes that are not on the disk yet."""
        most_bytes = self.most_bytes
        if most_bytes is None:
            n_free = shutil.disk_usage(self.path).free + catalog.n_bytes() - n_unwritten
            most_bytes = int(n_free * _SHARE_OF_FREE_SPACE)
        evicted = catalog.evict(most_bytes)
        for file in evicted:
            self._path_of(file).unlink(missing_ok=True)
        return evicted

    def _remove_all_pages(self) -> None:
        for path in self.path.iterdir():
            if _PAGE_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _is_whole(self, file: int, n_bytes: int) -> bool:
        try:
            return self._path_of(file).stat().st_size == n_bytes
        except OSError:
            return False

    def _path_of(self, file: int) -> Path:
        return self.path / f"pages-{file:012d}.safetensors"


def checked_folder(
    cache_dir: str | os.PathLike[str] | None,
    max_disk_bytes: int | None,
    prefix_cache: bool = True,
    names: tuple[str, str] = ("cache_dir", "max_disk_bytes"),
) -> Folder | None:
    """Return the folder that those arguments ask for, if any, without creating it yet."""
    dir_name, limit_name = names
    if max_disk_bytes is not None:
        max_disk_bytes = checked_int(limit_name, max_disk_bytes, LEAST_BYTES, sys.maxsize)
    if cache_dir is None:
        if max_disk_bytes is not None:
            raise InputError(f"{limit_name} is {max_disk_bytes}, but there is no {dir_name}")
        return None
    path = checked_path(dir_name, cache_dir).absolute()
    given = f"{dir_name} is {shown(os.fspath(cache_dir))}"
    if not prefix_cache:
        raise InputError(f"{given}, which needs prefix_cache=True")
    try:
        is_possible = stat.S_ISDIR(path.stat().st_mode)
    except OSError as error:  # A folder that is missing or out of reach may yet appear.
        is_possible = error.errno not in (errno.ENOTDIR, errno.ENAMETOOLONG)
    if not is_possible:
        raise InputError(f"{given}, which is not a folder")
    return Folder(path, max_disk_bytes)


def _checksum(key: bytes, page: NDArray[np.uint8]) -> int:
    """Return a checksum that covers the key too, so that no page can pass for another."""
    return zlib.crc32(page.data, zlib.crc32(key))


def _is_damage(error: BaseException) -> bool:
    return not isinstance(error, OSError) and _sqlite_code(error) not in _OUT_OF_REACH


def _sqlite_code(error: BaseException) -> int:
    """Return the error's primary result code, or 0 if it is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
