"""From recorded work to native steps, and where each buffer lies in the arena."""

from __future__ import annotations

from bisect import bisect

from mmrt.runtime._native import ARENA, Runtime, Step
from mmrt.runtime.chains import Chain, chain_windows
from mmrt.runtime.groups import Group
from mmrt.runtime.peepholes import merge_maps
from mmrt.runtime.values import Buffer, Head, Map, Recorder


def fuse(recorder: Recorder, runtime: Runtime) -> tuple[list[Step], int]:
    """Return the steps that do the recorded work, and the bytes of arena that they need."""
    groups: list[Group] = []
    for item in _without_copies(recorder.work):
        if isinstance(item, Map) and groups and groups[-1].admits(item):
            groups[-1].add(item)
        else:
            groups.append(Group(item))
    for group in groups:
        if group.head:
            group.take_epilogue(recorder)
        else:
            group.widen(recorder)
        if group.maps:
            group.find_temporaries()
            group.maps = merge_maps(group.maps, group.temporary, recorder)
    stages = chain_windows(groups, runtime.threads)
    size = _lay_out(stages)
    return [stage.step(runtime) for stage in stages], size


def _without_copies(work: list[Map | Head]) -> list[Map | Head]:
    """Where a result is only copied, as into a concatenation, have it written there in the first place."""
    writers: dict[Buffer, Map | Head] = {}
    kept = []
    for item in work:
        writer = writers.get(item.a[0]) if isinstance(item, Map) and item.op == "copy" else None
        if (
            isinstance(item, Map)
            and writer is not None
            and writer.out == item.a
            and (writer.rows, writer.columns) == (item.rows, item.columns)
            and item.a[0].size == item.rows * item.columns
            and item.a[0].readers == len(item.out[2]) == 1
        ):
            writer.out = item.out
        else:
            kept.append(item)
            writer = item
        writers[item.out[0]] = writer
    return kept


def _lay_out(groups: list[Group | Chain]) -> int:
    """Give each buffer the lowest free offset for the steps from its first write to its last use."""
    last_use = {buffer: group for group in groups for buffer in (*group.reads, *group.written)}
    taken: list[tuple[int, int]] = []  # the start and end of each live buffer, in order
    live: set[Buffer] = set()
    size = 0
    for group in groups:
        for buffer in group.written:
            if buffer.base == ARENA and buffer not in live:
                spent = [old for old in group.overwritable(buffer) if old in live and last_use[old] is group]
                if spent:  # already in this core's cache, where any other place may be in another's
                    live.remove(spent[0])
                    live.add(buffer)
                    buffer.offset = spent[0].offset
                    continue
                needed, start = -(-buffer.size // 32) * 128, 0
                for low, high in taken:
                    if low - start >= needed:
                        break
                    start = high
                taken.insert(bisect(taken, (start, 0)), (start, start + needed))
                live.add(buffer)
                buffer.offset, size = start, max(size, start + needed)
        for buffer in (*group.reads, *group.written):
            if buffer in live and last_use[buffer] is group:
                live.remove(buffer)
                del taken[bisect(taken, (buffer.offset, 0))]
    return size
