"""The SQLite database of a cache's folder: which file holds each page, and when it was used.

Nothing in it is trusted. A page counts only if its checksum matches, so the database is never
synced, and one that turns out to be damaged is replaced.
"""

import sqlite3
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

_VERSION = 1  # of the folder's whole format
_MOST_DIGESTS = 256  # of checkpoints' files
_SCHEMA = (
    # Files are evicted by `used_at`, and among equals the end of a prefix goes before its start.
    "CREATE TABLE files (id INTEGER PRIMARY KEY, n_bytes INTEGER, used_at INTEGER, depth INTEGER)",
    "CREATE INDEX files_by_age ON files (used_at, depth DESC)",
    "CREATE TABLE pages (key BLOB PRIMARY KEY, file INTEGER, checksum INTEGER) WITHOUT ROWID",
    "CREATE INDEX pages_by_file ON pages (file)",
    "CREATE TABLE digests (stamp BLOB, digest BLOB)",
    # It has one row, so that no write has to add up all the files.
    "CREATE TABLE totals (n_bytes INTEGER, next_file INTEGER)",
    "INSERT INTO totals VALUES (0, 1)",
    f"PRAGMA user_version = {_VERSION}",
)


class Place(NamedTuple):
    """Where a page is stored, and what it must look like."""

    file: int
    file_bytes: int
    checksum: int


class Catalog:
    """Runs the queries, within one transaction.

    Every query fetches all its rows, because an unfinished one would keep the database locked.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def prepare_to_write(self) -> None:
        """Apply the settings that cannot change within a transaction."""
        self._connection.execute("PRAGMA synchronous = OFF")
        if not self._number("PRAGMA page_count"):  # Keep it small, and let it shrink.
            self._connection.execute("PRAGMA page_size = 1024")
            self._connection.execute("PRAGMA auto_vacuum = FULL")

    def create_if_empty(self) -> bool:
        """Create the tables of a new database, and return whether it was new."""
        if self._number("PRAGMA schema_version"):
            return False
        for statement in _SCHEMA:
            self._connection.execute(statement)
        return True

    def check_version(self) -> None:
        if (version := self._number("PRAGMA user_version")) != _VERSION:
            raise sqlite3.DatabaseError(f"the cache has the format {version}, not {_VERSION}")

    def n_bytes(self) -> int:
        """Return the size of all files of pages, and of the database itself."""
        n_blocks = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        own = n_blocks * self._number("PRAGMA page_size")
        return own + self._number("SELECT n_bytes FROM totals")

    def next_file(self) -> int:
        return self._number("SELECT next_file FROM totals")

    def place(self, key: bytes) -> Place | None:
        query = "SELECT file, n_bytes, checksum FROM pages JOIN files ON id = file WHERE key = ?"
        rows = self._connection.execute(query, [key]).fetchall()
        return Place(*map(int, rows[0])) if rows else None

    def add_file(
        self, n_bytes: int, checksums: Mapping[bytes, int], parent: bytes | None, depth: int
    ) -> None:
        """Record the file that `next_file` names, with the checksum of each of its pages.

        A page is useless without those before it, so it must not outlive them. The file therefore
        takes its time of last use from the file that holds the page `parent`. If that page has been
        evicted, the new file is the first in line for eviction.
        """
        execute = self._connection.execute
        file = self.next_file()
        query = "SELECT used_at FROM pages JOIN files ON id = file WHERE key = ?"
        used_at = time.time_ns()
        if parent:
            [(used_at,)] = execute(query, [parent]).fetchall() or [(0,)]
        execute("INSERT INTO files VALUES (?, ?, ?, ?)", [file, n_bytes, used_at, depth])
        pages = [(key, file, checksum) for key, checksum in checksums.items()]
        self._connection.executemany("INSERT OR REPLACE INTO pages VALUES (?, ?, ?)", pages)
        execute("UPDATE totals SET n_bytes = n_bytes + ?, next_file = next_file + 1", [n_bytes])

    def remove_file(self, file: int) -> None:
        execute = self._connection.execute
        for (n_bytes,) in execute("SELECT n_bytes FROM files WHERE id = ?", [file]).fetchall():
            execute("UPDATE totals SET n_bytes = n_bytes - ?", [n_bytes])
        execute("DELETE FROM files WHERE id = ?", [file])
        execute("DELETE FROM pages WHERE file = ?", [file])

    def evict(self, most_bytes: int) -> Collection[int]:
        """Remove the least recently used files until the rest fits, and return them."""
        evicted: set[int] = set()
        query = "SELECT id FROM files ORDER BY used_at, depth DESC LIMIT 1"
        while self.n_bytes() > most_bytes and (rows := self._connection.execute(query).fetchall()):
            file = int(rows[0][0])
            if file in evicted:
                raise sqlite3.DatabaseError("the cache's order of files is damaged")
            evicted.add(file)
            self.remove_file(file)
        if not self._connection.execute(query).fetchall():  # A damaged total must not last.
            self._connection.execute("UPDATE totals SET n_bytes = 0")
        return evicted

    def mark_used(self, files: Iterable[int]) -> None:
        now = time.time_ns()
        query = "UPDATE files SET used_at = ? WHERE id = ?"
        self._connection.executemany(query, [(now, file) for file in files])

    def digest(self, stamp: bytes) -> bytes | None:
        query = "SELECT digest FROM digests WHERE stamp = ? AND typeof(digest) = 'blob'"
        rows = self._connection.execute(query, [stamp]).fetchall()
        return rows[0][0] if rows else None

    def add_digest(self, stamp: bytes, digest: bytes) -> None:
        added = self._connection.execute("INSERT INTO digests VALUES (?, ?)", [stamp, digest])
        query = "DELETE FROM digests WHERE rowid <= ? - ?"
        self._connection.execute(query, [added.lastrowid, _MOST_DIGESTS])

    def _number(self, query: str) -> int:
        [(number,)] = self._connection.execute(query).fetchall()
        return int(number)
