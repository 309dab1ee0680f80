"""The geometry of convolution and pooling, which their definitions, their lowerings and the passes share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import integers
from mmrt.ops.registry import Compute, Factory, check_choice, require

Sizes = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]  # before and after each spatial axis


class Sliding(NamedTuple):
    """How a window moves over the spatial axes.

    With `pads` of None, it is padded to give one output per stride. An odd one of those pads goes last, or first if
    `extra_pad_first`. With `ceil_mode`, a last window may hang over the padding, if it starts before that. With
    `keeps_one`, an only window may, by less than a stride.
    """

    strides: Sizes
    dilations: Sizes
    pads: Pads | None
    channels_first: bool = False
    extra_pad_first: bool = False
    ceil_mode: bool = False
    keeps_one: bool = False

    @classmethod
    def of_onnx(
        cls, rank: int, strides: Sizes = (), dilations: Sizes = (), pads: Sizes = (), auto_pad: str = "NOTSET"
    ) -> Sliding:
        """Read ONNX's attributes, for `rank` spatial axes. Its `pads` are all those before, then all those after."""
        strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
        require(rank > 0, "its input has no spatial axis")
        for name, sizes in (("strides", strides), ("dilations", dilations)):
            require(len(sizes) == rank and min(sizes) > 0, f"{name} {list(sizes)} must be {rank} positive numbers")
        require(len(pads) == 2 * rank and min(pads) >= 0, f"pads {list(pads)} must be {2 * rank} widths")
        if check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) == "VALID":
            pads = (0,) * 2 * rank
        widths = None if auto_pad.startswith("SAME") else tuple(zip(pads[:rank], pads[rank:], strict=True))
        return cls(strides, dilations, widths, extra_pad_first=auto_pad == "SAME_LOWER")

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
                before, after = self._halves(max((-(-size // stride) - 1) * stride + reach - size, 0))
            else:
                before, after = self.pads[axis]
            if self.ceil_mode:
                last_start = -((reach - before - size - after) // stride) * stride
                after = last_start + reach - before - size - stride * (last_start >= before + size)
            elif self.keeps_one and 0 < reach - before - size - after < stride:
                after = reach - before - size
            room = before + size + after - reach + stride
            if room <= -stride or taps < 1:
                raise InvalidArgumentError(f"a window of {list(window)} does not fit an input of {list(sizes)}")
            outputs.append(max(room, 0) // stride)
            pads.append((before, max(after, 0)))
        return tuple(outputs), tuple(pads)

    def counted_pads(self, pads: Pads) -> Pads:
        """Return the pads that `fit` gave, less what `ceil_mode` added."""
        return tuple(map(min, pads, self.pads or pads)) if self.ceil_mode else pads

    def spread(self, sizes: Sizes, window: Sizes, extra: Sizes, wanted: Sizes = ()) -> tuple[Sizes, Sizes]:
        """Return the spatial sizes of a transposed convolution's result, and how much is cut from the start of each.

        The windows that are spread from an input of `sizes`, and `extra` zeros after them, are cut to the `wanted`
        sizes, or else by the pads.
        """
        outputs, cuts = [], []
        for axis, (size, taps, stride) in enumerate(zip(sizes, window, self.strides, strict=True)):
            whole = (size - 1) * stride + (taps - 1) * self.dilations[axis] + 1 + extra[axis]
            if self.pads is None:
                output = wanted[axis] if wanted else min(size * stride, whole)
                cut = self._halves(max(whole - output, 0))[0]
            else:
                output, cut = whole - sum(self.pads[axis]), self.pads[axis][0]
            if output < 1 or size < 1:
                raise InvalidArgumentError(f"a window of {list(window)} leaves nothing of an input of {list(sizes)}")
            outputs.append(output)
            cuts.append(cut)
        return tuple(outputs), tuple(cuts)

    def _halves(self, total: int) -> tuple[int, int]:
        before = (total + self.extra_pad_first) // 2
        return before, total - before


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


def transposed_convolution_from(spread: Callable[[Sliding, Any, Any, Sizes, Sizes], Any]) -> Factory:
    """Return the factory of `_TransposedConvolution`, the transpose of the `_Convolution` with the same filters.

    Its first input is the shape of its result, or only the spatial sizes. With `output_padding`, the sizes are those
    of `Sliding.spread`, and that input may be empty. `spread` takes channels-last images, their filters, the shape of
    the result, and how much is cut from the start of each spatial axis.
    """

    def build(*, sliding: Sliding, depthwise: bool = False, groups: int = 1, output_padding: Sizes = ()) -> Compute:
        def compute(input_sizes: Array, w: Any, given: Any) -> Any:
            y, sizes = sliding.to_channels_last(given), integers(input_sizes)
            require(w.ndim == y.ndim and w.size, f"{list(w.shape)} is not the shape of a filter")
            batch, inputs, window = y.shape[0], y.shape[1:-1], w.shape[:-2]
            if output_padding:
                spatial, cuts = sliding.spread(inputs, window, output_padding, tuple(sizes))
                shape = batch, *spatial, w.shape[-2] * groups
            else:
                shape = tuple(sliding.image_shape(sizes, batch, w.shape[-2]))
                inputs, pads = sliding.fit(shape[1:-1], window)
                cuts = tuple([before for before, _ in pads])
            w = w.reshape((*window, 1, w.shape[-2] * w.shape[-1])) if depthwise else w
            found, rest = divmod(shape[-1], w.shape[-2])
            if y.shape != (shape[0], *inputs, w.shape[-1]) or not found or rest or w.shape[-1] % found:
                raise InvalidArgumentError(f"{list(given.shape)} is not a convolution of {sizes or list(shape)}")
            return sliding.from_channels_last(spread(sliding, y, w, shape, cuts))

        return compute

    return build
