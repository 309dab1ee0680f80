"""The geometry of convolution and pooling, shared by the NumPy definitions and the native steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.ops.registry import Compute, Factory, check_choice

Sizes = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]

_FORMATS = {"NHWC": 2, "NCHW": 2, "NDHWC": 3, "NCDHW": 3}


class Sliding:
    """How a window moves over the spatial axes, from an op's attributes."""

    def __init__(
        self, data_format: str, padding: str, strides: Sizes, dilations: Sizes = (), explicit_paddings: Sizes = ()
    ) -> None:
        self.rank = _FORMATS[check_choice("data_format", data_format, _FORMATS)]
        self.channels_first = data_format[1] == "C"
        self.strides = self.spatial("strides", strides)
        self.dilations = self.spatial("dilations", dilations) if dilations else (1,) * self.rank
        self.same = padding == "SAME"
        self.pads: Pads = ((0, 0),) * self.rank
        if padding == "EXPLICIT" and min(explicit_paddings, default=0) >= 0:
            pairs = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
            self.pads = self._only_spatial("explicit_paddings", pairs, (0, 0))
        elif padding not in ("SAME", "VALID") or explicit_paddings:
            raise InvalidArgumentError(f"padding {padding!r} with {list(explicit_paddings)} is not valid")

    def spatial(self, name: str, sizes: Sizes) -> Sizes:
        """Return the spatial part of an attribute that has a positive size per axis."""
        if min(sizes, default=0) < 1:
            raise InvalidArgumentError(f"{name} {list(sizes)} must all be positive")
        return self._only_spatial(name, sizes, 1)

    def _only_spatial(self, name: str, values: Sequence[Any], neutral: Any) -> tuple[Any, ...]:
        if len(values) != self.rank + 2:
            raise InvalidArgumentError(f"{name} {list(values)} must cover {self.rank + 2} axes")
        if values[0] != neutral or values[1 if self.channels_first else -1] != neutral:
            raise UnimplementedError(f"{name} {list(values)} act on the batch or the channels, which is not handled")
        return tuple(values[2:] if self.channels_first else values[1:-1])

    def to_channels_last(self, x: Any) -> Any:
        if x.ndim != self.rank + 2:
            raise InvalidArgumentError(f"its input must have rank {self.rank + 2}, but has shape {list(x.shape)}")
        return x.transpose((0, *range(2, x.ndim), 1)) if self.channels_first else x

    def from_channels_last(self, x: Any) -> Any:
        return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1))) if self.channels_first else x

    def fit(self, sizes: Sizes, window: Sizes) -> tuple[Sizes, Pads]:
        """Return the output's spatial sizes, and the padding before and after each axis of the input."""
        outputs, pads = [], []
        for size, taps, stride, dilation, pad in zip(
            sizes, window, self.strides, self.dilations, self.pads, strict=True
        ):
            reach = (taps - 1) * dilation + 1
            if self.same:
                total = max((-(-size // stride) - 1) * stride + reach - size, 0)
                pad = total // 2, total - total // 2
            room = size + pad[0] + pad[1] - reach + stride
            if room <= -stride or taps < 1:
                raise InvalidArgumentError(f"a window of {list(window)} does not fit an input of {list(sizes)}")
            outputs.append(max(room, 0) // stride)
            pads.append(pad)
        return tuple(outputs), tuple(pads)


def two_dimensional(make: Callable[[Sliding], Compute]) -> Factory:
    """Return a factory that takes a 2D convolution's attributes."""

    def build(
        *, strides: Sizes, padding: str, dilations: Sizes = (), explicit_paddings: Sizes = (), data_format: str = "NHWC"
    ) -> Compute:
        return make(Sliding(data_format, padding, strides, dilations, explicit_paddings))

    return build


def three_dimensional(make: Callable[[Sliding], Compute]) -> Factory:
    def build(*, strides: Sizes, padding: str, dilations: Sizes = (), data_format: str = "NDHWC") -> Compute:
        return make(Sliding(data_format, padding, strides, dilations))

    return build
