"""How many threads a Session uses when it is not told."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress

_MOST_BY_DEFAULT = 16  # one request seldom gains from more


def default_threads(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """Return the least of the CPUs that this process may run on, its cgroup's quota and OMP_NUM_THREADS."""
    limits = [_MOST_BY_DEFAULT, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    limits += _quotas(cgroups, membership)
    return min(limit for limit in limits if limit is not None and limit > 0)


def _quotas(cgroups: str, membership: str) -> Iterator[int]:
    readings = [_read(f"{cgroups}/cpu/cpu.cfs_quota_us") + _read(f"{cgroups}/cpu/cpu.cfs_period_us")]  # version 1
    group = next((line[3:] for line in _read(membership) if line.startswith("0::")), "/").rstrip("/").split("/")
    readings += [_read(f"{cgroups}{'/'.join(group[: depth + 1])}/cpu.max") for depth in range(len(group))]
    for words in readings:
        if len(words) == 2 and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).split()
    except OSError:
        return []
