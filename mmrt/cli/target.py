"""What `mmrt run` and `mmrt bench` call: a signature, or some of a graph's tensors."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable

from mmrt import formats, frontends
from mmrt.errors import InvalidArgumentError
from mmrt.executor._executor import Callable
from mmrt.runtime.session import Session
from mmrt.storage.package import ONNX_GRAPH


def tensor_names(arguments: list[str], model: str) -> list[str]:
    """Split each of `arguments` at its commas, unless it is the name of one of the model's tensors as it stands."""
    parts = {text: [name.strip() for name in text.split(",") if name.strip()] for text in arguments}
    if doubtful := [text for text in parts if parts[text] != [text]]:
        with formats.open(model) as package:
            if package.has_graph(ONNX_GRAPH):  # TensorFlow's names have no commas or spaces
                known = frontends.load(package, None, None).names.table or {}
                parts |= {text: [text] for text in doubtful if text in known}
    return [name for text in arguments for name in parts[text]]


class Target:
    """Unless tensors are fetched by name, a model that has signatures is called through one, by its keys."""

    def __init__(self, session: Session, args: argparse.Namespace) -> None:
        self.session, self.fetches, self.signature = session, args.fetch and tensor_names(args.fetch, args.model), None
        if args.signature or (not (args.fetch or session.interface) and session.signatures):
            only = next(iter(session.signatures)) if len(session.signatures) == 1 else "serving_default"
            self.signature = session.signatures[args.signature or only]
        self.inputs = self.signature.dense_inputs if self.signature else session.inputs
        self.ports = session.interface.inputs if session.interface else {}

    def named(self, arguments: list[str]) -> dict[str, str]:
        """Split each NAME=VALUE. Without a name, it is for the only input."""
        found = {}
        for argument in arguments:
            known = [name for name in self.inputs if argument.startswith(f"{name}=")]  # which may hold a "=" too
            name = max(known, key=len, default=argument.partition("=")[0])
            value = argument[len(name) + 1 :]
            if name == argument or os.path.exists(argument):
                if len(self.inputs) != 1:
                    raise InvalidArgumentError(f"write NAME={argument}, as the inputs are {list(self.inputs)}")
                name, value = next(iter(self.inputs)), argument
            if not (self.signature or self.session.interface):
                names = self.session._model.graph.names
                name = names.of(names.resolve(name))
            if name in found:
                raise InvalidArgumentError(f"{name} is given twice")
            found[name] = value
        return found

    def make_callable(self, feeds: Iterable[str]) -> Callable:
        """Return a function from the values of `feeds` to a dict of results."""
        if self.signature:
            return self.signature.make_callable(tuple(feeds))
        return self.session.make_callable({name: name for name in self.fetches or self.session.outputs}, feeds)
