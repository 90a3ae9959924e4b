"""How much memory, and how much address space, the system allows this process."""

import contextlib
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from kvext.ops.backend import Room

_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def physical() -> Room:
    machine = Room(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, "the machine's memory")
    return min([machine, *(Room(n, "the container's memory limit") for n in _cgroup_limits())])


def _cgroup_limits() -> Iterator[int]:
    """Of the process's own group and those above it, under both versions of cgroups."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if controllers in ("", "memory") else ():
            if (limit := _text(_CGROUPS / controllers / folder / name).strip()).isdigit():
                yield int(limit)


def address_space() -> Iterator[Room]:
    """What each limit that is set still leaves."""
    in_use = _text(_PROCESS / "statm").split()
    for kind, field, name in (resource.RLIMIT_AS, 0, "-v"), (resource.RLIMIT_DATA, 5, "-d"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = int(in_use[field]) * mmap.PAGESIZE if in_use else 0
            yield Room(max(limit - used, 0), f"ulimit {name}")


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
