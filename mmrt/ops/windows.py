"""The geometry of convolution and pooling, which their definitions, their lowerings and the passes share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mmrt.errors import InvalidArgumentError
from mmrt.ops.registry import Compute, Factory, require

Sizes = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]  # before and after each spatial axis


class Sliding(NamedTuple):
    """How a window moves over the spatial axes. With `pads` of None, it is padded to give one output per stride."""

    strides: Sizes
    dilations: Sizes
    pads: Pads | None
    channels_first: bool = False

    @property
    def rank(self) -> int:
        return len(self.strides)

    def to_channels_last(self, x: Any) -> Any:
        if x.ndim != self.rank + 2:
            raise InvalidArgumentError(f"its input must have rank {self.rank + 2}, but has shape {list(x.shape)}")
        return x.transpose((0, *range(2, x.ndim), 1)) if self.channels_first else x

    def from_channels_last(self, x: Any) -> Any:
        return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1))) if self.channels_first else x

    def image_shape(self, sizes: list[int], batch: int, channels: int) -> list[int]:
        """Return a channels-last shape, from one in the op's own order or from the spatial sizes alone."""
        if len(sizes) == self.rank:
            return [batch, *sizes, channels]
        return [sizes[0], *sizes[2:], sizes[1]] if self.channels_first else sizes

    def fit(self, sizes: Sizes, window: Sizes) -> tuple[Sizes, Pads]:
        """Return the output's spatial sizes, and the padding before and after each axis of the input."""
        outputs, pads = [], []
        for axis, (size, taps, stride) in enumerate(zip(sizes, window, self.strides, strict=True)):
            reach = (taps - 1) * self.dilations[axis] + 1
            if self.pads is None:
                total = max((-(-size // stride) - 1) * stride + reach - size, 0)
                before, after = total // 2, total - total // 2
            else:
                before, after = self.pads[axis]
            room = before + size + after - reach + stride
            if room <= -stride or taps < 1:
                raise InvalidArgumentError(f"a window of {list(window)} does not fit an input of {list(sizes)}")
            outputs.append(max(room, 0) // stride)
            pads.append((before, after))
        return tuple(outputs), tuple(pads)


def convolution_from(convolve: Callable[[Sliding, Any, Any, bool], Any]) -> Factory:
    """Return the factory of `_Convolution`, from a function that convolves a batch of channels-last images.

    The op's filters are [*window, depth, count], where `depth` is the channels of one group, and `groups`, if it is
    given, must agree. `depthwise` ones are [*window, channels, multiplier], and reach `convolve` in the usual form.
    """

    def build(*, sliding: Sliding, depthwise: bool = False, groups: int | None = None, batch_dims: int = 1) -> Compute:
        def compute(x: Any, w: Any) -> Any:
            x = sliding.to_channels_last(x)
            require(w.ndim == x.ndim and w.size, f"{list(w.shape)} is not the shape of a filter")
            channels, depth = x.shape[-1], w.shape[-2]
            found = channels // depth
            if not found or channels % depth or w.shape[-1] % found or (depthwise and found > 1):
                raise InvalidArgumentError(f"the input has {channels} channels, but the filter takes {depth}")
            if groups not in (None, found):
                raise InvalidArgumentError(f"{channels} channels are not {groups} groups of the filter's")
            w = w.reshape((*w.shape[:-2], 1, depth * w.shape[-1])) if depthwise else w
            return sliding.from_channels_last(convolve(sliding, x, w, depthwise))

        def in_one_batch(x: Any, w: Any) -> Any:
            batch = x.shape[:batch_dims]
            y = compute(x.reshape((math.prod(batch), *x.shape[batch_dims:])), w)
            return y.reshape(batch + y.shape[1:])

        return compute if batch_dims == 1 else in_one_batch

    return build
