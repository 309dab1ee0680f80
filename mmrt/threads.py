"""How many CPUs the process has, and how many threads a Session uses when it is not told."""

from __future__ import annotations

import os
from contextlib import suppress

from mmrt.cgroups import MEMBERSHIP, ROOT, cpu_quotas

_MOST_BY_DEFAULT = 16  # one request seldom gains from more


def usable_cpus(cgroups: str = ROOT, membership: str = MEMBERSHIP) -> int:
    """Return the lesser of the CPUs that this process may run on and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(limit for limit in (allowed, *cpu_quotas(cgroups, membership)) if limit > 0)


def default_threads(cgroups: str = ROOT, membership: str = MEMBERSHIP) -> int:
    """Return the lesser of the usable CPUs and OMP_NUM_THREADS, and at most 16."""
    limits = [_MOST_BY_DEFAULT, usable_cpus(cgroups, membership)]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)
