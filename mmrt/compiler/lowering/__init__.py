"""The table of ops that run natively in float32.

A lowering has the form of an op's definition: it takes the attributes, and returns a function of the inputs. That
function records work instead of doing it. It declines a case through `expect`, and need not explain a user's mistake:
whatever it raises, the definition runs. Any other exception, on inputs that the definition takes, is logged as a bug.
"""

from collections.abc import Callable
from importlib import import_module

from mmrt.compiler.lowering import elementwise, matmul, placing
from mmrt.graph.node import Node
from mmrt.ops import registry
from mmrt.ops.registry import Compute, Factory

# A lowering that only some kinds of model need is given by its module and name, and imported when first used.
WEIGHTED = matmul.LOWERINGS | {"_Convolution": "conv.convolution_op", "_Pool": "conv.pool"}
WEIGHTED |= {"_Recurrence": "recurrent.recurrence", "_NarrowProduct": "narrow.narrow_product"}

# Per op, its lowering and which of its inputs are values. The others are known arrays, such as axes.
LOWERINGS = elementwise.LOWERINGS | placing.LOWERINGS | {op: (lower, slice(None)) for op, lower in WEIGHTED.items()}
LOWERINGS["_TransposedConvolution"] = "conv_transpose.transposed", slice(1, None)
LOWERINGS["onnx.Resize"] = "resize.resize", slice(1)


def lowering_of(node: Node, kernel_of: Callable[[Node], Compute]) -> Compute:
    """Return the function that records a native node's work. For an op that only moves elements, that is its kernel."""
    if node.op not in LOWERINGS:
        return kernel_of(node)
    factory = factory_of(node.op)
    return factory(**registry.bind(factory, node.attrs, {}))


def factory_of(op: str) -> Factory:
    if not isinstance(found := LOWERINGS[op][0], str):
        return found
    module, name = found.split(".")
    factory: Factory = getattr(import_module(f"{__name__}.{module}"), name)
    return factory
