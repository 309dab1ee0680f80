"""The limits that Linux's control groups, of either version, set on this process.

`root` is where they are mounted, and `membership` is the file that lists the process's own.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

ROOT = "/sys/fs/cgroup"
MEMBERSHIP = "/proc/self/cgroup"

# Where a group states its limit and its use, and which fields of that use the kernel cannot evict.
MemoryFiles = tuple[str, str, tuple[str, str]]


def cpu_quotas(root: str = ROOT, membership: str = MEMBERSHIP) -> Iterator[int]:
    """Yield the quota, in whole CPUs, of each group around this process that has one."""
    for folder, version in _folders("cpu", root, membership):
        names = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in names for word in _read(f"{folder}/{name}").split()]
        if len(words) == 2 and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


def memory_limits(root: str = ROOT, membership: str = MEMBERSHIP) -> Iterator[MemoryFiles]:
    """Yield the files of each group around this process that allows less memory than the machine has."""
    for folder, version in _folders("memory", root, membership):
        path = f"{folder}/memory.max" if version == 2 else f"{folder}/memory.limit_in_bytes"
        limit = _read(path).strip()
        if limit.isdigit() and int(limit) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
            yield path, f"{folder}/memory.stat", ("anon", "shmem") if version == 2 else ("total_rss", "total_shmem")


def _folders(controller: str, root: str, membership: str) -> Iterator[tuple[str, int]]:
    """Yield the folder and the version of the process's group, and of each group that holds it."""
    mount, version, group = f"{root}/{controller}", 1, "/"
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            together = f"{root}/{controllers}"
            mount, version, group = together if os.path.isdir(together) else f"{root}/{controller}", 1, path
            break
        if not controllers:
            mount, version, group = root, 2, path
    # A container's own group may be mounted as the root, though its path still starts from the host's.
    parts = [part for part in group.split("/") if part]
    while parts and not os.path.isdir(os.path.join(mount, *parts)):
        del parts[0]
    for depth in range(len(parts) + 1):
        yield os.path.join(mount, *parts[:depth]), version


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
