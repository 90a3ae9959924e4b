"""How much memory, address space and processor time the system allows this process."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

if sys.platform == "win32":
    import ctypes

    from kvext.system import windows
else:
    import resource

# These are absent outside Linux, and then no container's limit is found.
_PROCESS = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")


class Room(NamedTuple):
    """A number of bytes that this process may use, and the limit that it comes from."""

    n_bytes: int
    limit: str  # its name, for an error message


if sys.platform == "win32":

    def _windows_memory() -> tuple[int, int]:
        """Return the size of the machine's memory, and how much of it is available."""
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, and then those two
        windows.memory_status(status)
        return int(status[1]), int(status[2])


def _machine_bytes() -> int:
    if sys.platform == "win32":
        return _windows_memory()[0]
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def physical() -> Room:
    """Return the machine's memory, or a container's limit if that is lower."""
    machine = Room(_machine_bytes(), "the machine's memory")
    limits = _cgroup_numbers("memory", ["memory.max"], ["memory.limit_in_bytes"])
    containers = [Room(n_bytes, "the container's memory limit") for [n_bytes] in limits]
    return min([machine, *containers])


def available() -> int:
    """Return how many more bytes this process could take now, within any container's limit.

    The system's cache of files counts as available. macOS gives no such figure, so there it is all
    of the machine's memory.
    """
    if sys.platform == "win32":
        return _windows_memory()[1]
    kibibytes = _figure(_MEMINFO, "MemAvailable:")
    amounts = [_machine_bytes() if kibibytes is None else kibibytes << 10]
    for folder, is_v1 in _cgroups("memory"):
        limit = _text(folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).strip()
        if limit.isdigit():
            used = _figure(folder / "memory.stat", "total_rss" if is_v1 else "anon") or 0
            amounts.append(max(int(limit) - used, 0))
    return min(amounts)


def _figure(path: Path, name: str) -> int | None:
    """Return the number that follows a name, in a file that has one name on each line."""
    lines = (line.split() for line in _text(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), None)


def threads(usual: int) -> int:
    """Return `usual`, or as many threads as a container's CPU quota can keep busy if that is fewer.

    More threads would spend the quota on waiting for each other.
    """
    quotas = _cgroup_numbers("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([usual, *(max(quota // period, 1) for quota, period in quotas)])


def _cgroup_numbers(
    controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yield the numbers in those files for each cgroup that sets a limit with them."""
    for folder, is_v1 in _cgroups(controller):
        names = v1_files if is_v1 else v2_files
        words = " ".join(_text(folder / name) for name in names).split()
        if words and all(word.isdigit() for word in words):  # "max" and -1 mean no limit
            yield list(map(int, words))


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of the process's cgroup and of each above it, and if it is of version 1."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        is_v1 = bool(controllers)  # version 2 has one hierarchy, and names no controllers
        if is_v1 and controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            yield _CGROUPS / controllers / folder, is_v1


def address_space() -> list[Room]:
    """Return how much address space is left under each ulimit that is set."""
    rooms: list[Room] = []
    if sys.platform != "win32":
        pages_in_use = _text(_PROCESS / "statm").split()
        # For each limit: the column of statm that counts against it, and ulimit's flag.
        for kind, column, flag in (resource.RLIMIT_AS, 0, "-v"), (resource.RLIMIT_DATA, 5, "-d"):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                used = int(pages_in_use[column]) * mmap.PAGESIZE if pages_in_use else 0
                rooms.append(Room(max(limit - used, 0), f"ulimit {flag}"))
    return rooms


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
