"""Every op's definition: an input is a GraphDef of one op on constants, as the comparisons with TensorFlow make."""

import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from fuzz._graphs import edited, on_a_small_machine, use, use_converted
from tests.support import cases

EXTERNAL = True
_LARGEST_SEED = 8192


def cases_of(wanted: Callable[[str], bool], count: int) -> Iterator[bytes]:
    """Yield a few small graphs for each op that is `wanted`."""
    import tensorflow as tf

    cases.import_all()

    def graph_of(op: str, seed: int) -> bytes:
        with tf.Graph().as_default() as graph:
            if isinstance(made := cases.CASES[op](cases.Draw(seed)), dict):
                getattr(tf.raw_ops, op)(**made)
        return graph.as_graph_def().SerializeToString(deterministic=True)

    for op in filter(wanted, sorted(cases.CASES)):
        yield from islice((data for seed in range(20) if len(data := graph_of(op, seed)) <= _LARGEST_SEED), count)


def seeds(folder: Path) -> Iterator[bytes]:
    return cases_of(lambda op: True, 2)


def mutate(data: bytes, seed: int) -> bytes | None:
    return edited(data, seed, 0.05)


def run(data: bytes, folder: Path) -> None:
    (path := folder / "graph.pb").unlink(missing_ok=True)
    path.write_bytes(data)
    choice, may_loop = zlib.crc32(data), b"NextIteration" in data or b"While" in data
    if choice % 8:
        on_a_small_machine(lambda: use(path, (), may_loop), MMRT_FOLD=str(choice & 1))
    else:
        on_a_small_machine(lambda: use_converted(path, folder, (), may_loop))
