"""What a SavedModel or a checkpoint adds to its graph: the variables' first values, assets and signatures."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import DataLossError, NotFoundError, UnimplementedError
from mmrt.formats.bundle import array_of
from mmrt.frontends.tensorflow.predictions import guess_outputs
from mmrt.graph.model import PLACEHOLDERS
from mmrt.graph.names import Names, parse_tensor_name
from mmrt.graph.node import TARGET, Node, Ref, Shape, ordered, origin
from mmrt.ops import registry
from mmrt.passes.folding import Keep
from mmrt.passes.inlining import INSIDE
from mmrt.passes.pipeline import Passes
from mmrt.passes.variables import VARIABLES, Key, key_of
from mmrt.storage.filesystem import FileSystem
from mmrt.storage.package import Package

_OMITTED = np.empty(0)  # stands for a tensor that `convert` left out


class Serving:
    """Changes `nodes` so that they need no file. `described` is what `meta_graph` found beside the graph."""

    def __init__(
        self,
        nodes: dict[str, Node],
        top_level: Container[str],
        described: Mapping[str, Any],
        package: Package,
        files: FileSystem,
        keep: Keep | None,
    ) -> None:
        self.nodes, self.top_level, self.package, self.keep, self.described = nodes, top_level, package, keep, described
        self.omitted = set(described.get("omitted", ()))
        self.arrays: dict[str, Array] = {}  # the package's tensors that were read
        self.readers: dict[str, set[Key]] = {}  # the variables that start from each
        self.assets = {name: self.stored(name) for name in described["assets"].values()}
        for tensor, name in described["assets"].items():
            if (holder := parse_tensor_name(tensor)[0]) in nodes:
                self.set_constant(holder, np.array(name.encode(errors="surrogateescape"), object))
        self.startup: list[Ref] = self.restore(described["restore"], files) if described["restore"] else []
        self.startup += [(self.known(name, "its initialiser")[0], TARGET) for name in described["init"]]
        self.signatures = {
            name: {
                side: {key: self.checked(name, each) for key, each in tensors.items()}
                for side, tensors in sides.items()
            }
            for name, sides in described["signatures"].items()
        }
        del self.package
        if not described["restore"] and any(node.op == "RestoreV2" for node in nodes.values()):
            unset = self.variables_of(self.outputs()) - self.variables_of(self.startup)
            if unset:
                raise NotFoundError(
                    f"nothing gives its variable {min(unset)[1]!r} a value. Is its variables folder missing?"
                )

    def variables_of(self, tensors: list[Ref]) -> set[Key]:
        return {key_of(node) for node in ordered(self.nodes, [name for name, _ in tensors]) if node.op in VARIABLES}

    def known(self, tensor: str, role: str) -> Ref:
        if (ref := parse_tensor_name(tensor))[0] not in self.nodes:
            raise DataLossError(f"{role} names {tensor!r}, which is not in the graph")
        return ref

    def checked(self, signature: str, described: Mapping[str, Any]) -> dict[str, Any]:
        if "parts" in described:
            described = {**described, "parts": [self.checked(signature, part) for part in described["parts"]]}
        tensor = described["tensor"]
        op = tensor and self.nodes[self.known(tensor, f"the signature {signature!r}")[0]].op
        return {**described, "optional": op == "PlaceholderWithDefault"}

    def outputs(self) -> list[Ref]:
        """Return what the signatures give or, where there are none, a guess at the model's predictions."""
        if "outputs" in self.described:
            return [(name, port) for name, port in self.described["outputs"]]
        if not self.signatures:
            return guess_outputs(self.nodes, self.top_level)
        return Names().behind(each for sides in self.signatures.values() for each in sides["outputs"].values())

    def stored(self, name: str) -> Array:
        if name not in self.package:
            raise NotFoundError(f"its checkpoint lacks {name!r}. Are the graph and the checkpoint of the same model?")
        if name not in self.arrays:
            keep, package = self.keep, self.package
            self.arrays[name] = keep(array_of(package.entry(name).read())) if keep else array_of(package[name])
        return self.arrays[name]

    def set_constant(self, name: str, value: Array) -> Ref:
        self.nodes[name] = Node(name, "Const", (), {"value": value, "dtype": dtypes.lookup(value.dtype)})
        return name, 0

    def restore(self, target: str, files: FileSystem) -> list[Ref]:
        """Follow the saver's own nodes to give each variable its value. Return those that restore anything else."""
        nodes, target = self.nodes, self.known(target, "its saver")[0]
        names: dict[int, str] = {}
        is_function = target + INSIDE in nodes
        for node in ordered(nodes, [target]):
            if node.op == "RestoreV2":
                found = self.restored_by(node)
                names |= {id(value): name for name, value in found}
                values = [self.set_constant(f"{node.name}#{i}", value) for i, (_, value) in enumerate(found)]
                nodes[node.name] = Node(node.name, "_Each", tuple(values), {})
        graph = Passes(nodes, files, self.keep).prepare([(target, TARGET)])
        initial: dict[Key, Array] = {}
        others: list[Ref] = []
        for node in graph.nodes.values():
            variable = graph.nodes.get(node.inputs[0][0]) if node.inputs else None
            assigns = node.op in ("Assign", "AssignVariableOp") and variable is not None and variable.op in VARIABLES
            if variable and assigns and (value := graph.constants.get(node.inputs[-1])) is not None:
                if value is not _OMITTED:
                    initial[key_of(variable)] = _fitted(variable, value, node)
                    self.readers.setdefault(names.get(id(value), ""), set()).add(key_of(variable))
            elif node.inputs and node.name in nodes and node.op not in PLACEHOLDERS and not registry.can_fold(node.op):
                others.append((node.name, TARGET))
        for original, copy in _saved_as_copies(nodes, self.top_level) if is_function else ():
            if copy in initial and original not in initial:
                initial[original] = initial[copy]
                self.readers.setdefault(names.get(id(initial[copy]), ""), set()).add(original)
        for node in [node for node in nodes.values() if node.op in VARIABLES and key_of(node) in initial]:
            attrs = {**node.attrs, "initial": initial[key_of(node)]}
            nodes[node.name] = Node(node.name, node.op, node.inputs, attrs, node.controls)
        nodes[target] = Node(target, "RestoreV2", (), {})  # run again, it would ignore the file name that it is fed
        return others

    def restored_by(self, node: Node) -> list[tuple[str, Array]]:
        given = [self.nodes[origin(self.nodes, ref)[0]].attrs.get("value") for ref in node.inputs[1:]]
        lists = [
            array.reshape(-1).tolist() for array in given if isinstance(array, np.ndarray) and array.dtype == object
        ]
        if len(lists) != 2 or len(lists[0]) != len(lists[1]):
            raise UnimplementedError(f"{node} does not list its tensors as constants")
        names = [name.decode(errors="backslashreplace") for name in lists[0]]
        return [
            (name, _OMITTED if name in self.omitted else _part(self.stored(name), name, part))
            for name, part in zip(names, lists[1], strict=True)
        ]

    def pruned_to(self, outputs: list[Ref], signatures: Mapping[str, Any]) -> dict[str, Any]:
        """Keep only the checkpoint's tensors that `outputs` need, and return the new description."""
        variables = self.variables_of([*outputs, *self.startup])
        self.omitted |= {name for name, readers in self.readers.items() if name and readers.isdisjoint(variables)}
        return {**self.described, "signatures": signatures, "omitted": sorted(self.omitted), "outputs": outputs}


def _saved_as_copies(nodes: Mapping[str, Node], top_level: Container[str]) -> Iterator[tuple[Key, Key]]:
    """Yield each variable that another is initialised from, and that other.

    Given a Keras 3 model, `tf.saved_model.save` writes a saver for such copies, but signatures that read the originals.
    """
    for node in nodes.values():
        if node.op == "AssignVariableOp" and node.name in top_level and len(node.inputs) == 2:
            copy, read = (nodes[name] for name, _ in node.inputs)
            if read.op == "ReadVariableOp" and read.inputs:
                yield key_of(nodes[read.inputs[0][0]]), key_of(copy)


def _part(whole: Array, name: str, described: bytes) -> Array:
    """Return the part of a partitioned variable that b"10 20 0,5:-" describes: the whole shape, then each extent."""
    if not described:
        return whole
    try:
        *shape, extents = described.split()
        bounds = [
            (0, None) if e == b"-" else (int(e.split(b",")[0]), sum(map(int, e.split(b","))))
            for e in extents.split(b":")
        ]
        if tuple(map(int, shape)) == whole.shape:
            return whole[tuple(slice(*each) for each in bounds)]
    except (ValueError, IndexError):
        pass
    raise DataLossError(f"the graph asks for part {described!r} of {name!r}, which has shape {list(whole.shape)}")


def _fitted(variable: Node, value: Array, assign: Node) -> Array:
    dtype, shape = variable.attrs.get("dtype"), variable.attrs.get("shape")
    # Old graphs write an unknown shape as [].
    fits = not (isinstance(shape, Shape) and shape and assign.attrs.get("validate_shape", True)) or shape.admits(
        value.shape
    )
    if not fits or not isinstance(dtype, dtypes.DType) or dtype.numpy != value.dtype:
        raise DataLossError(
            f"{variable} is {dtype}{shape}, but its checkpoint holds {value.dtype}{list(value.shape)}. "
            "Are they of the same model?"
        )
    return value
