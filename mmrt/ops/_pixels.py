"""What the readers of image files share.

Each finds its way round its own file, and gives Pillow only the compressed pixels. Pillow's readers of whole files
would refuse, or warn of, large images and large or damaged metadata, all of which TensorFlow takes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.extras import library
from mmrt.ops.registry import require

_MOST_VALUES = 1 << 29  # TensorFlow's limit, which keeps a small file from claiming all memory
_DECODERS = {"JPEG": "jpeg", "PNG": "zip", "GIF": "gif"}


def pillow() -> Any:
    return library("PIL.Image", "image")


def check_size(*sizes: int) -> None:
    require(min(sizes) > 0, f"an image of shape {list(sizes)} is empty")
    require(math.prod(sizes) < _MOST_VALUES, f"an image of shape {list(sizes)} is too large")


def damaged(format: str, cause: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"its input is a damaged {format} file: {cause}")


def decompress(format: str, data: bytes, mode: str, height: int, width: int, *options: Any) -> Array:
    """Return bytes as [height, width, channels]. `options` are those of Pillow's decoder for the format."""
    try:
        image = pillow().frombytes(mode, (width, height), data, _DECODERS[format], *options)
    except (ValueError, OSError) as error:
        raise damaged(format, error) from error
    layout = "YCbCrX" if mode == "YCbCr" else mode  # with the spare byte that `smooth_rgb` takes
    return np.frombuffer(image.tobytes("raw", layout), np.uint8).reshape(height, width, -1)
