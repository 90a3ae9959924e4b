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

# Where these are absent, as outside Linux, there is no container's limit to find.
_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


class Room(NamedTuple):
    n_bytes: int
    limit: str  # what sets it, in the words of an error


def _machine_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # its own size comes first, and then the memory's
        windows.memory_status(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def physical() -> Room:
    machine = Room(_machine_bytes(), "the machine's memory")
    limits = _cgroup_numbers("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([machine, *(Room(n, "the container's memory limit") for [n] in limits)])


def threads(usual: int) -> int:
    """No more than a container's quota keeps busy: more would spend it waiting for each other."""
    quotas = _cgroup_numbers("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([usual, *(max(quota // period, 1) for quota, period in quotas)])


def _cgroup_numbers(
    controller: str, files: list[str], older_files: list[str]
) -> Iterator[list[int]]:
    """Those files' contents wherever they set a limit: in the process's own group and those above
    it, under both versions of cgroups."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own, names = Path(group.lstrip("/")), older_files if controllers else files
        for folder in (
            (own, *own.parents) if controller in (controllers or controller).split(",") else ()
        ):
            words = " ".join(
                _text(_CGROUPS / controllers / folder / name) for name in names
            ).split()
            if words and all(word.isdigit() for word in words):
                yield list(map(int, words))


def address_space() -> list[Room]:
    """What each limit that is set still leaves."""
    rooms: list[Room] = []
    if sys.platform != "win32":
        in_use = _text(_PROCESS / "statm").split()
        for kind, field, name in (resource.RLIMIT_AS, 0, "-v"), (resource.RLIMIT_DATA, 5, "-d"):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                used = int(in_use[field]) * mmap.PAGESIZE if in_use else 0
                rooms.append(Room(max(limit - used, 0), f"ulimit {name}"))
    return rooms


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
