"""Image files. Their pixels must equal TensorFlow's exactly."""

import io
import struct
import zlib

import numpy as np

from tests.support.cases import case
from tests.support.cases.text import tf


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
    file = saved(
        pillow(picture(d, len(mode), least), mode),
        "JPEG",
        **options | {"subsampling": 0} if mode == "CMYK" else options,
    )
    at = file.index(b"\xff\xdb")
    return file[:at] + b"".join(d.pick(*JPEG_METADATA) for _ in range(d.pick(0, 3))) + file[at:] + trailer(d)


def segment(marker, contents):
    return struct.pack(">BBH", 255, marker, len(contents) + 2) + contents


JPEG_METADATA = (
    segment(0xE1, b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + b"\xff\xc0" * 30000),
    segment(0xE2, b"ICC_PROFILE\0"),
    segment(0xE2, b"ICC_PROFILE\0\1\7" + bytes(65000)) * 20,
    segment(0xE0, b"JFIF"),
    segment(0xEE, b"Adobe"),
    segment(0xED, b"Photoshop 3.0\08BIM\3\xed"),
    b"\xff\xfe\0\0",
    b"junk\xff\0\xff\xff\xff\x01",
)


def trailer(d):
    return d.pick(b"", b"", b"\0", d.rng.bytes(99))


def chunk(contents, is_intact=True):
    return struct.pack(">I", len(contents) - 4) + contents + struct.pack(">I", zlib.crc32(contents) ^ (not is_intact))


PNG_METADATA = (
    chunk(b"zTXtkey\0\0" + zlib.compress(bytes(3 << 20))),
    chunk(b"iTXtkey\0\1\0\0\0" + zlib.compress(bytes(3 << 20))),
    chunk(b"zTXtkey\0\7junk"),
    chunk(b"tEXtkey\0value", is_intact=False),
    chunk(b"gAMA\0\0\x80\0", is_intact=False),
    chunk(b"tRNS\0\0", is_intact=False),
    chunk(b"pHYs\0"),
    chunk(b"acTL\0"),
    chunk(b"fcTL" + bytes(range(26))),
    chunk(b"eXIfjunk"),
)


def png(d):
    """Written by hand, to have every colour type, depth and kind of transparency."""
    kind = d.pick(0, 2, 3, 4, 6)
    depth = d.pick(*{0: (1, 2, 4, 8, 16), 3: (1, 2, 4, 8)}.get(kind, (8, 16)))
    height, width, channels = d.size(9), d.size(17), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    rows = [d.rng.bytes(-(-width * channels * depth // 8)) for _ in range(height)]
    if kind == 2:  # a row of grey pixels
        rows[-1] = np.frombuffer(rows[-1], f"u{depth // 8}")[::3].repeat(3).tobytes()
    chunks = [b"IHDR" + struct.pack(">IIBBxxx", width, height, depth, kind)]
    gamma = b"gAMA" + struct.pack(">I", d.pick(45455, 55556, 95100, 100000, 220000))
    profile = b"iCCPname\0\0" + zlib.compress(bytes(2 << 20))
    chunks += d.pick([], [profile], [gamma], [gamma], [b"sRGB\0"], [gamma, b"sRGB\0"])
    chunks += [b"sBIT" + bytes([d.size(depth)] * channels)] * d.chance(0.2)
    if kind == 3:
        chunks += [b"PLTE" + d.rng.bytes(3 * d.size(1 << depth)), *[b"tRNS" + d.rng.bytes(2)] * d.chance()]
    elif kind < 3 and d.chance():
        first = np.frombuffer(rows[0], ">u2" if depth == 16 else "u1")[:channels] >> max(8 - depth, 0)
        chunks.append(b"tRNS" + first.astype(">u2").tobytes())
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = [chunk(each) for each in chunks]
    for _ in range(d.pick(0, 3)):
        framed.insert(d.pick(1, -2, -1), d.pick(*PNG_METADATA))
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed) + trailer(d)


def gif(d, most=3):
    pixels, frames = picture(d, 1, 4), []
    for _ in range(d.size(most)):
        pixels[d.rng.integers(4) :, d.rng.integers(4) : 9] = d.rng.integers(4)
        frames.append(pillow(pixels, "P"))
        frames[-1].putpalette(np.random.default_rng(0).bytes(768))
    options = d.pick({}, {"transparency": 1}, {"disposal": 2})
    options |= d.pick({}, {"comment": bytes(1000)}, {"interlace": False})
    file = saved(frames[0], "GIF", save_all=True, append_images=frames[1:], **options)
    screen = d.pick(file[6:10], file[6:10], b"\1\0\1\0", b"\xff" * 4)
    ending = d.pick(b";" + trailer(d), b"", b"junk", b"!\xfe\x09cut")
    return file[:6] + screen + file[10:-1] + ending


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
    options = jpeg_options(d)
    room = 32 // options["ratio"]
    window = [d.size(room) - 1, d.pick(0, room // 2, d.size(room)), d.size(room), d.size(room)]
    if "dct_method" in options:  # edges within a chroma sample, as there libjpeg does the smoothing before the crop
        window[1::2] = d.pick(1, 3), d.pick(2, 4)
    return {"contents": jpeg(d, least=64), "crop_window": window, **options}


case("ExtractJpegShape")(lambda d: {"contents": jpeg(d, ("L", "RGB", "CMYK")), "output_type": d.pick("int32", "int64")})
case("DecodePng")(lambda d: {"contents": png(d), "channels": d.pick(0, 1, 1, 3, 4), "dtype": d.pick("uint8", "uint16")})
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
