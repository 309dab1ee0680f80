"""SessionKernels: how a Session builds its kernels, and where it keeps them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any
from weakref import finalize

from mmrt.dtypes import Array
from mmrt.errors import FailedPreconditionError, NotFoundError, blame
from mmrt.executor._executor import Runtime
from mmrt.graph.node import WRITTEN_AS, Node
from mmrt.ops import registry
from mmrt.ops._quick import quick_attributes, quickened
from mmrt.ops.registry import Compute
from mmrt.runtime.op_segment import OpSegment


class SessionKernels:
    """One Session's hold on an OpSegment, where its kernels and variables are kept."""

    def __init__(self, segment: OpSegment | None, handle: str, runtime: Runtime) -> None:
        segment = OpSegment() if segment is None else segment
        self.segment, self.handle, self.runtime = segment, handle, runtime
        self.assets: dict[str, Array] = {}
        self._state: dict[Hashable, Any] = {}
        segment.add_hold(handle)
        self._drop_hold = finalize(self, segment.remove_hold, handle)
        self._drop_hold.atexit = False  # nor later, when the modules that it needs may be gone

    def get(self, node: Node) -> Compute:
        def create() -> Compute:
            try:
                kernel = registry.create_kernel(
                    node, share=self.share, node_name=node.name, assets=partial(_asset, self.assets)
                )
                return quickened(node.op, node.attrs, kernel)
            except Exception as error:
                raise blame(error, str(node)) from error

        if WRITTEN_AS in node.attrs and registry.can_fold(
            node.op
        ):  # the passes may make it otherwise for other fetches
            return create()
        return self.share((node.name, node.op), create)  # type: ignore[no-any-return]

    def share(self, key: Hashable, create: Callable[[], Any]) -> Any:
        try:
            shared = self.segment.find_or_create(self.handle, key, create)
        except NotFoundError:
            if self._drop_hold.alive:
                raise
            raise FailedPreconditionError("the Session was closed") from None
        if hasattr(shared, "changes"):
            self._state[key] = shared
        return shared

    def changes(self) -> int:
        """Count the writes so far to variables and tables."""
        return sum(state.changes for state in list(self._state.values()))

    def release(self) -> None:
        self.assets, self._state = {}, {}
        self._drop_hold()


def quick_kernel(node: Node) -> Compute | None:
    """Return a quick kernel that builds its definition only when an input needs that, as importing one takes time.

    Return None if the op has no such kernel, or the node has an attribute that only the definition could judge.
    """
    heeded = quick_attributes(node.op)
    if heeded is None or not all(key in heeded or registry.is_inert(key, value) for key, value in node.attrs.items()):
        return None
    definition = cache(partial(registry.create_kernel, node))
    return quickened(node.op, node.attrs, lambda *inputs: definition()(*inputs))


def _asset(assets: Mapping[str, Array], name: bytes) -> bytes:
    if (found := assets.get(name.decode(errors="surrogateescape"))) is None:
        raise NotFoundError(f"{name!r} is not one of the model's assets, and a graph reads no other file")
    return found.tobytes()
