"""Small ONNX models, and running them on mmrt and on ONNX Runtime. Both libraries are imported on first use."""

import os

import numpy as np

import mmrt
from tests.support import assert_matches

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it would report usage over the network

IR_VERSION = 10


class Graph:
    """Builds a model: `g.Add(x, y)` adds a node, and returns its output's name, or a list of `outputs=` of them.

    An input of a node is a name, None for one that is left out, or an array. `place(array)` says what becomes of that:
    by default an initialiser. `feeds` has a value for each input of the graph.
    `g["com.microsoft::Gelu"]` names a domain.
    """

    def __init__(self, opset=21, prefix="t"):
        self.opset, self.prefix, self.count = opset, prefix, 0
        self.nodes, self.inputs, self.initialisers, self.feeds, self.functions = [], [], [], {}, []

    def name(self):
        self.count += 1
        return f"{self.prefix}{self.count}"

    def input(self, array, shape="fixed", name=None):
        """`shape` is a list of sizes and names, None for any rank, "open" for any sizes, or "fixed"."""
        from onnx import helper

        array, name = np.asarray(array), name or self.name()
        shape = {"fixed": array.shape, "open": [None] * array.ndim}[shape] if isinstance(shape, str) else shape
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        self.feeds[name] = array
        return name

    def constant(self, array, name=None):
        from onnx import numpy_helper

        self.initialisers.append(numpy_helper.from_array(np.asarray(array), name or self.name()))
        return self.initialisers[-1].name

    place = constant

    def __getitem__(self, op):
        from onnx import helper, numpy_helper

        def add(*inputs, outputs=None, **attrs):
            domain, _, name = op.rpartition("::")
            given = ["" if x is None else x if isinstance(x, str) else self.place(x) for x in inputs]
            made = [self.name() for _ in range(outputs or 1)]
            attrs = {key: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for key, x in attrs.items()}
            self.nodes.append(helper.make_node(name, given, made, domain=domain, **attrs))
            return made if outputs else made[0]

        return add

    def __getattr__(self, op):
        return self[op]

    def graph(self, outputs):
        import onnx

        results = [onnx.ValueInfoProto(name=name) for name in ([outputs] if isinstance(outputs, str) else outputs)]
        return onnx.helper.make_graph(self.nodes, self.prefix, self.inputs, results, self.initialisers)

    def model(self, outputs):
        from onnx import helper

        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in sorted(domains))]
        graph = self.graph(outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, functions=self.functions)

    def save(self, outputs, path):
        path.write_bytes(self.model(outputs).SerializeToString())
        return path


def their_session(model):
    """Open a path or bytes with ONNX Runtime, on one thread and with nothing fused."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def our_answers(path, feeds):
    mmrt.convert(path, path.with_suffix(".mmrt"))
    with mmrt.Session(path.with_suffix(".mmrt"), threads=1) as session:
        return session.run(None, feeds)


def assert_same_answers(got, want, context=""):
    """For nested lists of results. ONNX Runtime's strings are `str`, and mmrt's `bytes`."""
    if isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want), context
        for ours, theirs in zip(got, want, strict=True):
            assert_same_answers(ours, theirs, context)
    elif want is None:
        assert got is None, context
    else:
        encoded = np.frompyfunc(str.encode, 1, 1)(want) if want.dtype.hasobject else want
        assert_matches(got, encoded, context)


def assert_as_onnx_runtime(g, outputs, folder, context=""):
    path = g.save(outputs, folder / "model.onnx")
    assert_same_answers(our_answers(path, g.feeds), their_session(path).run(None, g.feeds), context)


def embedder(path, scale=1.0, width=64, **saving):
    """Save a model from "ids" and "mask", [batch, length], to "pooled", [batch, width], and "total", a scalar.

    Return a NumPy function for "pooled". `saving` goes to `onnx.save`.
    """
    import onnx

    rng, g = np.random.default_rng(0), Graph()
    table, weights = (rng.standard_normal(shape, "f") * np.float32(scale) for shape in ((50, width), (width, width)))
    ids, mask = g.input([[0]], ["batch", "length"], "ids"), g.input(np.ones((1, 1), "f"), ["batch", "length"], "mask")
    g.MatMul(g.Gather(g.constant(table, "table"), ids), g.constant(weights, "weights"))
    g.nodes[-1].output[0] = hidden = "hidden"
    g.ReduceSum(g.Mul(hidden, g.Unsqueeze(mask, [2])), [1], keepdims=0)
    g.nodes[-1].output[0] = "pooled"
    g.ReduceSum(mask, keepdims=0)
    g.nodes[-1].output[0] = "total"
    model = g.model(["pooled", "total"])
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("pooled", 1, ["batch", width]))
    onnx.helper.set_model_props(model, {"language": "en"})
    onnx.save(model, path, **saving)
    return lambda ids, mask: (table[ids] @ weights * mask[..., None]).sum(1)


EMBEDDER_FEEDS = {"ids": np.array([[1, 2, 3], [4, 5, 0]]), "mask": np.array([[1, 1, 1], [1, 1, 0]], "f")}
