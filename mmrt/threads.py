"""How many threads a Session uses when it is not told."""

from __future__ import annotations

import os
from contextlib import suppress

from mmrt.cgroups import MEMBERSHIP, ROOT, cpu_quotas

_MOST_BY_DEFAULT = 16  # one request seldom gains from more


def default_threads(cgroups: str = ROOT, membership: str = MEMBERSHIP) -> int:
    """Return the least of the CPUs that this process may run on, its cgroup's quota and OMP_NUM_THREADS."""
    limits = [_MOST_BY_DEFAULT, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    limits += cpu_quotas(cgroups, membership)
    return min(limit for limit in limits if limit is not None and limit > 0)
