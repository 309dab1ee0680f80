"""The call that runs one node in NumPy, in a plan that was made just now or stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmrt.executor._executor import SCALAR_OPS, Call, ScalarKernel
from mmrt.graph.node import PASSED_ON, Node
from mmrt.ops import registry

if TYPE_CHECKING:
    from mmrt.ops.registry import Compute
    from mmrt.runtime.kernels import SessionKernels


def call_of(
    node: Node,
    kernels: SessionKernels,
    label: str,
    reads: Sequence[int],
    writes: Sequence[tuple[int, int]],
    frees: Sequence[int],
    predicates: Sequence[int],
    *,
    quick: Compute | None = None,
) -> Call:
    """`quick` is the node's quick kernel, if that has been made already. No such kernel is donated an input."""
    if quick is not None:
        return Call(quick, label, reads, writes, frees, predicates, None, _scalar_kernel(node))
    only_passes = node.op in PASSED_ON or (node.op == "Merge" and not any(output for output, _ in writes))
    donated = getattr(registry.find(node.op), "donated_input", None)
    kernel = None if only_passes else kernels.get(node)
    return Call(kernel, label, reads, writes, frees, predicates, donated, _scalar_kernel(node))


def _scalar_kernel(node: Node) -> ScalarKernel | None:
    if node.op not in SCALAR_OPS:
        return None
    return ScalarKernel(node.op, **node.attrs) if node.op == "_Branch" else ScalarKernel(node.op)
