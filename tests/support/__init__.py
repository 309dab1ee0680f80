"""What several test files share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from mmrt import dtypes
from mmrt._core import as_results
from mmrt.frontends.tensorflow.decode import decode_nodes
from mmrt.graph.names import parse_tensor_name
from mmrt.graph.node import Shape, ordered
from mmrt.ops.registry import create_kernel
from mmrt.storage import directory

ROOT = Path(__file__).parents[2]
PREFIX = "memmapped_package://"


def python(code, *arguments, check=True, **environment):
    """Run `code` in a child process, so that a crash or a hang fails one test and not the suite."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT, env=os.environ | environment)
    assert not check or done.returncode == 0, done.stderr
    return done


def address(array):
    return np.asarray(array).ctypes.data


def mappings(path):
    """Return the address ranges at which this process maps `path`."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if os.path.realpath(path) in line]
    return [range(*(int(bound, 16) for bound in line.split()[0].split("-"))) for line in lines]


def smaps(pid, field, path=""):
    """Sum a field of a process's mappings of `path`, or of all, without mmrt's parser."""
    total, inside = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            inside = line.endswith(path and os.path.realpath(path))
        elif inside and line.startswith(f"{field}:"):
            total += int(line.split()[1]) << 10
    return total


def require_lease(path):
    if mmrt.open(path).guard.state != "leased":
        import pytest  # which programs that use these helpers need not have

        pytest.skip("this file system grants no leases")


def is_mapped_from(array, path):
    return any(address(array) in mapping for mapping in mappings(path))


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.unlink()  # a new file, so that no live mapping changes
    path.write_bytes(data)


def write_tensorflow_package(path, regions, graph=None, alignment=64, lengths=True):
    """Lay a package out as TensorFlow's writer does; without `lengths`, as it did before version 1.14."""
    data, rows = bytearray(), []
    for name, content in regions.items():
        data += bytes(-len(data) % alignment)
        rows.append((PREFIX + name, len(data), len(bytes(content)) * lengths))
        data += bytes(content)
    if graph is not None:
        serialised = graph.graph.SerializeToString()
        rows.append((PREFIX + ".", len(data), len(serialised) * lengths))
        data += serialised
    path.write_bytes(data + directory.encode(rows, len(data)))
    return path


def write_safetensors(path, tensors, metadata=None, misalign=0):
    """Lay a safetensors file out by its specification, with its data `misalign` bytes past a multiple of 8."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, array in tensors.items():
        span = [len(data), len(data := data + array.tobytes())]
        header[name] = {"dtype": dtypes.lookup(array.dtype).safetensors, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def assert_same(got, want):
    """Two dicts of arrays have the same names, and under each the same dtype, shape and bytes."""
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        plain = np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)
        assert (got[name].dtype, got[name].shape, got[name].tobytes()) == (plain.dtype, plain.shape, plain.tobytes()), (
            name
        )


def immutable(g, region, shape, dtype=np.float32, name="w"):
    return g.ImmutableConst(name=name, dtype=dtype, shape=Shape(shape), memory_region_name=region)


def dense_model(seed=0):
    """Return a graph from "x", [?, 64], through "hidden" to "y", [?, 48], and a NumPy function for "y"."""
    rng = np.random.default_rng(seed)
    w1, b1, w2 = (rng.standard_normal(shape, np.float32) / 8 for shape in ((64, 200), (200,), (200, 48)))
    g = Builder()
    product = g.MatMul(g.input("x", [-1, 64]), g.Identity(g.const(w1, "w1"), name="w1/read"), name="product")
    g.MatMul(g.Relu(g.BiasAdd(product, g.const(b1, "b1")), name="hidden"), g.const(w2, "w2"), name="y")
    return g, lambda x: np.maximum(x @ w1 + b1, 0) @ w2


def by_definition(g, fetches, feeds):
    """Run a graph through the ops' NumPy definitions alone, in float64, with no pass and no plan."""
    nodes = decode_nodes(g.graph)
    values = {parse_tensor_name(name): value for name, value in feeds.items()}
    refs = [parse_tensor_name(name) for name in fetches]
    with np.errstate(all="ignore"):
        for node in ordered(nodes, [ref[0] for ref in refs if ref not in values], values):
            inputs = [values[ref].astype(float) if values[ref].dtype == "f" else values[ref] for ref in node.inputs]
            values.update({(node.name, i): y for i, y in enumerate(as_results(create_kernel(node)(*inputs)))})
    return [values[ref] for ref in refs]


def assert_close(got, want, tolerance=2e-5, context=""):
    assert np.shape(got) == np.shape(want), context
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-6, err_msg=context)


def assert_matches(got, want, context=""):
    """A result has TensorFlow's dtype and shape, and its values: floats within rounding, and the rest exactly."""
    got, want = (np.array(x, object) if isinstance(x, bytes) else np.asarray(x) for x in (got, want))
    assert (got.dtype, got.shape) == (want.dtype, want.shape), context
    if got.dtype.kind in "fcV":
        wide = complex if got.dtype.kind == "c" else float
        assert_close(got.astype(wide), want.astype(wide), 1e-2 if got.dtype.itemsize < 4 else 2e-5, context)
    else:
        assert got.tolist() == want.tolist(), context
