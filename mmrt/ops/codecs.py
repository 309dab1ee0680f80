"""Ops that decode and encode image files."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.ops._gif_files import read_gif
from mmrt.ops._images import SIGNATURES, as_dtype, format_of, read_bmp, read_still
from mmrt.ops._jpeg_files import Header
from mmrt.ops._pixels import check_size, damaged, pillow
from mmrt.ops._png_files import png_file
from mmrt.ops._rows import as_bytes, tensor
from mmrt.ops.common import integers
from mmrt.ops.registry import Compute, check_choice, op, plain, plain_op, require

_ONNX_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # by Pillow's names


def _check_channels(channels: int) -> None:
    require(0 <= channels <= 4, f"channels must be in [0, 4], but is {channels}")


@op("DecodeJpeg", "DecodeAndCropJpeg", returns="uint8")
def decode_jpeg(
    *,
    channels: int = 0,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1.0,
    dct_method: str = "",
) -> Compute:
    _check_channels(channels)
    require(ratio in (1, 2, 4, 8), f"ratio must be 1, 2, 4 or 8, but is {ratio}")
    fast = check_choice("dct_method", dct_method, ("", "INTEGER_FAST", "INTEGER_ACCURATE")) != "INTEGER_ACCURATE"

    def compute(contents: Array, window: Array | None = None) -> Array:
        box = None if window is None else integers(window)
        try:
            return read_still(contents.item(), channels, np.uint8, box, ratio, fancy_upscaling, fast)
        except InvalidArgumentError as error:
            if try_recover_truncated and error.__cause__ is not None:
                raise UnimplementedError(f"{error}, and try_recover_truncated is not handled") from None
            raise

    return compute


@op("DecodePng", returns="dtype")
def decode_png(*, channels: int = 0, dtype: Any = np.uint8) -> Compute:
    _check_channels(channels)
    return lambda contents: read_still(contents.item(), channels, dtype)


@plain_op("DecodeGif", returns="uint8")
def decode_gif(contents: Array) -> Array:
    data = contents.item()
    return read_gif(data, 3) if data.startswith(SIGNATURES["Gif"]) else read_still(data, 3)[None]


@op("DecodeBmp", returns="uint8")
def decode_bmp(*, channels: int = 0) -> Compute:
    _check_channels(channels)

    def compute(contents: Array) -> Array:
        format_of(contents.item(), "Bmp")
        return read_bmp(contents.item(), channels)

    return compute


@op("DecodeImage", returns="dtype")
def decode_image(*, channels: int = 0, dtype: Any = np.uint8, expand_animations: bool = True) -> Compute:
    _check_channels(channels)

    def compute(contents: Array) -> Array:
        data = contents.item()
        format = format_of(data, *SIGNATURES)
        if format == "Gif":
            pixels = read_gif(data, channels) if expand_animations else read_gif(data, channels, first_only=True)[0]
        else:
            pixels = read_bmp(data, channels) if format == "Bmp" else read_still(data, channels, dtype)
        return as_dtype(pixels, dtype)

    return compute


@plain_op("onnx.ImageDecoder")
def image_decoder(contents: Array, *, is_grey: bool) -> Array:
    """As the standard has it, what is no image of its formats gives one without pixels."""
    images, channels = pillow(), 1 if is_grey else 3
    try:
        with images.open(io.BytesIO(contents.tobytes()), formats=_ONNX_FORMATS) as image:
            check_size(image.height, image.width, channels)
            return np.asarray(image.convert("L" if is_grey else "RGB")).reshape(image.height, image.width, channels)
    except images.UnidentifiedImageError:
        return np.empty((0, 0, channels), np.uint8)
    except (OSError, SyntaxError, images.DecompressionBombError) as error:
        raise damaged("image", error) from error


@plain_op("ExtractJpegShape", returns="output_type")
def extract_jpeg_shape(contents: Array, *, output_type: Any = np.int32) -> Array:
    format_of(contents.item(), "Jpeg")
    header = Header(contents.item())
    return np.array([header.height, header.width, len(header.samples)], output_type)


@op("EncodePng", returns="string")
def encode_png(*, compression: int = -1) -> Compute:
    require(-1 <= compression <= 9, "compression must be in [-1, 9]")

    def compute(images: Array) -> Array:
        require(images.ndim >= 3 and images.size and images.shape[-1] <= 4, f"{list(images.shape)} is not an image")
        flat = images.reshape(-1, *images.shape[-3:])
        return tensor((png_file(image, compression) for image in flat), images.shape[:-3])

    return compute


@op("EncodeJpeg", returns="string")
def encode_jpeg(
    *,
    format: str = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: str = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: str = "",
) -> Compute:
    channels = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}[check_choice("format", format, ("", "grayscale", "rgb"))]
    per_inch = 1 if check_choice("density_unit", density_unit, ("in", "cm")) == "in" else 2.54
    require(0 <= quality <= 100, f"quality must be in [0, 100], but is {quality}")

    def compute(pixels: Array) -> bytes:
        require(
            pixels.ndim == 3 and pixels.size and pixels.shape[2] in channels, f"{list(pixels.shape)} is not an image"
        )
        colour, file = pixels.shape[2] == 3, io.BytesIO()
        pillow().fromarray(pixels if colour else pixels[..., 0]).save(
            file,
            "JPEG",
            quality=quality,
            progressive=progressive,
            optimize=optimize_size,
            subsampling="4:2:0" if chroma_downsampling and colour else "4:4:4",
            dpi=(x_density * per_inch, y_density * per_inch),
            xmp=as_bytes(xmp_metadata),
        )
        return file.getvalue()

    return compute


plain("EncodeJpegVariableQuality", lambda pixels, quality: encode_jpeg(quality=quality.item())(pixels), "string")
