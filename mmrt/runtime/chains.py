"""Which windows run band by band with the GEMMs around them, as the blocks of a MobileNet do."""

from __future__ import annotations

from mmrt.runtime._native import ARENA, INPUT_BAND, OUTPUT_BAND, ChainStep, Runtime, Step
from mmrt.runtime.groups import Group
from mmrt.runtime.values import Buffer, Operand

_MOST_RECOMPUTED = 0.15  # the share of a producer's rows that threads may compute twice
_FEWEST_PIXELS = 48  # per thread, below which each would read all the weights for too little work
_LARGEST_WHOLE = 256 << 10  # floats of an input that a thread may hold whole


class Chain:
    """A window's group, with its producer, its consumer or both."""

    def __init__(self, producer: Group | None, window: Group, consumer: Group | None, parts: int, by_columns: bool):
        self.members, self.parts, self.by_columns = (producer, window, consumer), parts, by_columns
        self.groups = [group for group in self.members if group]
        self.reads = [buffer for group in self.groups for buffer in group.reads]
        self.written: dict[Buffer, Operand] = self.groups[-1].written
        for group, base in ((producer, INPUT_BAND), (consumer and window, OUTPUT_BAND)):
            if group:
                group.out[0].base = base

    def overwritable(self, buffer: Buffer) -> list[Buffer]:
        return []  # a neighbouring task may still be reading rows that this one has finished with

    def step(self, runtime: Runtime) -> Step:
        producer, window, consumer = steps = [group.step(runtime) if group else None for group in self.members]
        assert window is not None
        chain = ChainStep(runtime, producer, window, consumer, self.parts, self.by_columns)
        chain.label = " > ".join(step.label for step in steps if step)
        return chain


def _feeds(first: Group, second: Group) -> bool:
    """Say whether all that `first` writes is read, pixel for pixel, by the head of `second` and by nothing else."""
    buffer = first.out[0]
    return (
        second.head is not None
        and second.head.pixels == (buffer, first.rows, first.columns)
        and buffer.base == ARENA
        and buffer.size == first.rows * first.columns
        and list(first.written) == [buffer]
        and buffer.readers == first.reads.get(buffer, 0) + 1
    )


def _is_gemm(group: Group | Chain | None) -> bool:
    return isinstance(group, Group) and group.head is not None and group.head.is_one_gemm


def chain_windows(groups: list[Group], threads: int) -> list[Group | Chain]:
    chained: list[Group | Chain] = []
    taken = None
    for group, after in zip(groups, [*groups[1:], None], strict=False):
        if group is taken:
            continue
        chain = None
        if group.head and group.head.window:
            before = chained[-1] if chained else None
            producer = before if isinstance(before, Group) and _is_gemm(before) and _feeds(before, group) else None
            chain = _chain(
                producer, group, after if after and _is_gemm(after) and _feeds(group, after) else None, threads
            )
        if chain:
            del chained[len(chained) - (chain.members[0] is not None) :]
            taken = chain.members[2]
        chained.append(chain or group)
    return chained


def _chain(producer: Group | None, window: Group, consumer: Group | None, threads: int) -> Chain | None:
    assert window.head is not None and window.head.window is not None
    rows, overlap = window.head.window
    repeated = overlap / rows if producer else 0  # by each cut between tasks
    if not (producer or consumer):
        return None
    if threads == 1:
        return Chain(producer, window, consumer, 1, False)
    if repeated * (threads - 1) <= _MOST_RECOMPUTED and rows >= 6 * threads and window.rows >= _FEWEST_PIXELS * threads:
        # More tasks than threads even out a slow one, where the cuts cost next to nothing.
        rounds = max(1, min(4, rows // (12 * threads), int(0.03 / (repeated * threads)) if repeated else 4))
        return Chain(producer, window, consumer, threads * rounds, False)
    if producer and window.columns >= 16 * threads and producer.rows * producer.columns <= _LARGEST_WHOLE:
        whole_rows = any(item.needs_whole_rows(group.columns) for group in (producer, window) for item in group.maps)
        return None if whole_rows else Chain(producer, window, None, threads, True)
    return None
