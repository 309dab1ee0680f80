"""Image files decode whatever their metadata holds, and those whose pixels are damaged are refused."""

import io
import struct
import zlib

import numpy as np
import pytest

from mmrt import errors
from mmrt.ops.registry import find

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("error")

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * 5
AFTER_PNG_HEADER = 33


def saved(format):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), format)
    return file.getvalue()


def decode(data, channels=3):
    return find("DecodeImage").factory(channels=channels, expand_animations=False)(np.array(data, object))


def chunk(contents, checksum=None):
    return struct.pack(">I", len(contents) - 4) + contents + struct.pack(">I", checksum or zlib.crc32(contents))


def png_with(extra):
    return saved("PNG")[:AFTER_PNG_HEADER] + extra + saved("PNG")[AFTER_PNG_HEADER:]


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXtkey\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"iCCPname\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"iCCPname\0\7junk"),
        chunk(b"tEXtkey\0value", checksum=1),
        chunk(b"gAMA\0"),
        chunk(b"tRNS\0"),
    ],
    ids=["large text", "large profile", "damaged profile", "wrong checksum", "short gamma", "short transparency"],
)
def test_a_png_decodes_whatever_its_ancillary_chunks_hold(extra):
    assert (decode(png_with(extra)) == PIXELS).all()


@pytest.mark.parametrize("metadata", [b"\xe2\0\x0eICC_PROFILE\0", b"\xe0\0\x06JFIF", b"\xe1\0\x0eExif\0\0II*\0\xff\0"])
def test_a_jpeg_decodes_whatever_its_metadata_holds(metadata):
    assert (decode(b"\xff\xd8\xff" + metadata + saved("JPEG")[2:]) == decode(saved("JPEG"))).all()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP"])
def test_pillows_limit_and_trailing_bytes_change_nothing(format, monkeypatch):
    file = saved(format)
    expected = decode(file)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert (decode(file + b",\xff\xd8 trailing bytes") == expected).all()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP"])
def test_a_file_cut_short_is_refused_unless_it_has_every_pixel(format):
    file = saved(format)
    for size in range(len(file)):
        try:
            pixels = decode(file[:size])
        except errors.InvalidArgumentError:
            continue
        assert (pixels == decode(file)).all()


@pytest.mark.parametrize(
    ("extra", "cause"), [(chunk(b"IDAT", checksum=1), "IDAT chunk fails its checksum"), (chunk(b"NEWS"), "unknown")]
)
def test_a_damaged_critical_chunk_is_named(extra, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        decode(png_with(extra))


@pytest.mark.parametrize(("is_interlaced", "rows"), [(False, [3, 3, 3]), (True, [1, 1, 2, 1, 1, 3])])
def test_a_png_that_lacks_its_last_row_is_refused(is_interlaced, rows):
    def black(rows):
        pixels = chunk(b"IDAT" + zlib.compress(bytes(sum(rows) + len(rows))))
        header = chunk(b"IHDR" + struct.pack(">IIBxxx?", 3, 3, 8, is_interlaced))
        return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND")

    assert decode(black(rows)).shape == (3, 3, 3)
    with pytest.raises(errors.InvalidArgumentError, match="not enough image data"):
        decode(black(rows[:-1]))


def test_a_png_with_a_gamma_turns_grey_in_linear_light():
    Image.new("RGB", (1, 1), (255, 0, 0)).save(file := io.BytesIO(), "PNG")
    plain = file.getvalue()
    assert decode(plain, 1).item() == 76
    assert decode(plain[:AFTER_PNG_HEADER] + chunk(b"sRGB\0") + plain[AFTER_PNG_HEADER:], 1).item() == 147
