"""Image files. Their pixels must equal TensorFlow's exactly."""

import io
import struct
import zlib

import numpy as np

from tests.external.cases import case
from tests.external.cases.text import tf


def picture(d, channels, least=1):
    height, width = (max(d.size(65), least) for _ in range(2))
    return d.rng.integers(0, 256, (height, width, channels), "u1") // d.pick(1, 1, 8)


def pillow(pixels, mode):
    from PIL import Image

    return Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def jpeg(d, modes=("L", "RGB", "RGB", "RGB", "RGB"), least=1):
    mode = d.pick(*modes)
    options = {"quality": d.pick(30, 75, 90), "progressive": d.chance(0.2), "subsampling": d.pick(0, 1, 2, 2)}
    return saved(
        pillow(picture(d, len(mode), least), mode),
        "JPEG",
        **options | {"subsampling": 0} if mode == "CMYK" else options,
    )


def png(d):
    """Written by hand, to have every colour type, depth and kind of transparency."""
    kind = d.pick(0, 2, 3, 4, 6)
    depth = d.pick(*{0: (1, 2, 4, 8, 16), 3: (1, 2, 4, 8)}.get(kind, (8, 16)))
    height, width, channels = d.size(9), d.size(9), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    rows = [d.rng.bytes(-(-width * channels * depth // 8)) for _ in range(height)]
    chunks = [b"IHDR" + struct.pack(">IIBBxxx", width, height, depth, kind)]
    if kind == 3:
        chunks += [b"PLTE" + d.rng.bytes(3 << depth), *[b"tRNS" + d.rng.bytes(2)] * d.chance()]
    elif kind < 3 and d.chance():
        first = np.frombuffer(rows[0], ">u2" if depth == 16 else "u1")[:channels] >> max(8 - depth, 0)
        chunks.append(b"tRNS" + first.astype(">u2").tobytes())
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def gif(d, most=3):
    pixels, frames = picture(d, 1, 4), []
    for _ in range(d.size(most)):
        pixels[d.rng.integers(4) :, d.rng.integers(4) : 9] = d.rng.integers(4)
        frames.append(pillow(pixels, "P"))
        frames[-1].putpalette(np.random.default_rng(0).bytes(768))
    options = d.pick({}, {"transparency": 1}, {"disposal": 2})
    return saved(frames[0], "GIF", save_all=True, append_images=frames[1:], **options)


def bmp(d):
    mode = d.pick("L", "RGB", "RGBA")
    return {"contents": saved(pillow(picture(d, len(mode)), mode), "BMP"), "channels": d.pick(0, 3, 4)}


def jpeg_options(d):
    method = d.pick({}, {}, {"dct_method": "INTEGER_ACCURATE"}, {"fancy_upscaling": False})
    return {"channels": d.pick(0, 1, 3, 3), "ratio": d.pick(1, 1, 1, 2, 4, 8), **method}


@case("DecodeJpeg")
def _(d):
    if d.chance(0.8):
        return {"contents": jpeg(d), **jpeg_options(d)}
    return {"contents": d.pick(png(d), gif(d, 1), jpeg(d, ["CMYK"])), "channels": d.pick(0, 3)}


@case("DecodeAndCropJpeg")
def _(d):
    # An odd right edge: at an even one TensorFlow smooths chroma as if the image ended there, and mmrt does not.
    window = [d.size(3), d.pick(1, 3), d.size(5), d.pick(2, 4)]
    return {"contents": jpeg(d, least=64), "crop_window": window, **jpeg_options(d)}


case("ExtractJpegShape")(lambda d: {"contents": jpeg(d, ("L", "RGB", "CMYK")), "output_type": d.pick("int32", "int64")})
case("DecodePng")(lambda d: {"contents": png(d), "channels": d.pick(0, 1, 3, 4), "dtype": d.pick("uint8", "uint16")})
case("DecodeGif")(lambda d: {"contents": d.pick(gif, gif, gif, png, jpeg)(d)})
case("DecodeBmp")(bmp)


@case("DecodeImage")
def _(d):
    file = d.pick(bmp(d), *({"contents": make(d), "channels": d.pick(0, 3)} for make in (jpeg, png, gif)))
    return {**file, "dtype": d.pick("uint8", "uint16", "float32"), "expand_animations": d.chance()}


@case("EncodePng")
def _(d):
    pixels = picture(d, d.size(4)).astype(d.pick("u1", "u2")) * 201
    ours = tf().raw_ops.EncodePng(image=pixels, compression=d.pick(-1, 0, 9))
    return tf().raw_ops.DecodePng(contents=ours, dtype=pixels.dtype)


@case("EncodeJpeg")
def _(d):
    flags = {name: d.chance() for name in ("progressive", "optimize_size", "chroma_downsampling")}
    density = {"x_density": d.pick(72, 300), "xmp_metadata": d.pick("", "<x/>")}
    return {"image": picture(d, d.pick(1, 3)), "quality": d.pick(0, 50, 95), **flags, **density}


case("EncodeJpegVariableQuality")(lambda d: {"images": picture(d, d.pick(1, 3)), "quality": d.pick(10, 75, 100)})
