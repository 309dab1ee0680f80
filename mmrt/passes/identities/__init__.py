"""Rules that say what a node comes to: one of the tensors before it, or a simpler node.

A rule changes nothing but rounding, and drops only checks that the shapes settle. If it raises, the node is left,
to report any mistake when it runs.
"""

from contextlib import suppress

from mmrt.errors import Error
from mmrt.graph.node import Node
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities import elementwise, gelu, indexing, movement, norms, picking, products  # noqa: F401
from mmrt.passes.identities.common import RULES, Simpler


def simpler(builder: GraphBuilder, node: Node) -> Simpler:
    """`node` is in the builder. Of a node that is returned, only the op, the inputs and the attributes count."""
    for simplify in RULES.get(node.op, ()):
        with suppress(Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            if found := simplify(builder, node):
                return found
    return None
