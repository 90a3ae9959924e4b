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


class Room(NamedTuple):
    """A number of bytes that this process may use, and the limit that it comes from."""

    n_bytes: int
    limit: str  # its name, for an error message


def _machine_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the memory's
        windows.memory_status(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def physical() -> Room:
    """Return the machine's memory, or a container's limit if that is lower."""
    machine = Room(_machine_bytes(), "the machine's memory")
    limits = _cgroup_numbers("memory", ["memory.max"], ["memory.limit_in_bytes"])
    containers = [Room(n_bytes, "the container's memory limit") for [n_bytes] in limits]
    return min([machine, *containers])


def threads(usual: int) -> int:
    """Return `usual`, or as many threads as a container's CPU quota can keep busy if that is fewer.

    More threads would spend the quota on waiting for each other.
    """
    quotas = _cgroup_numbers("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([usual, *(max(quota // period, 1) for quota, period in quotas)])


def _cgroup_numbers(
    controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yield the numbers in those files for each cgroup that sets a limit with them.

    The process's own cgroup counts, and so do all that are above it.
    """
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        is_v1 = bool(controllers)  # version 2 has one hierarchy, and names no controllers
        if is_v1 and controller not in controllers.split(","):
            continue
        names = v1_files if is_v1 else v2_files
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            contents = [_text(_CGROUPS / controllers / folder / name) for name in names]
            words = " ".join(contents).split()
            if words and all(word.isdigit() for word in words):  # "max" and -1 mean no limit
                yield list(map(int, words))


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
