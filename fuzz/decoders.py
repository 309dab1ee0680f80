"""The ops that parse what clients send: an input is a byte that picks the op, and the string that it is fed."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from fuzz._graphs import on_a_small_machine
from mmrt.ops.audio import encode_wav
from mmrt.ops.serialising import _serialised
from tests.support.cases import Draw, codecs

EXTERNAL = True


def _csv(g: Builder, x: str) -> str:
    return g.DecodeCSV(x, np.float32([1]), np.array([b""], object), np.int64([2]))


def _text(g: Builder, x: str) -> list[str]:
    return [
        g.StringToHashBucketFast(x, num_buckets=7),
        g.StringToHashBucketStrong(x, num_buckets=7, key=[1, 2]),
        g.UnicodeDecodeWithOffsets(x, input_encoding="UTF-8"),
        g.UnicodeDecode(x, input_encoding="UTF-16-BE", errors="ignore"),
        g.StringLower(x, encoding="utf-8"),
        g.StaticRegexReplace(x, pattern=r"(\pL)|\s*", rewrite=r"\1\0"),
        g.StringToHashBucket(x, num_buckets=7),
        g.StringSplitV2(g.Reshape(x, [1]), np.array(b"", object)),
        g.Substr(x, 0, 3, unit="UTF8_CHAR"),
    ]


_DECODERS = {
    "jpeg": lambda g, x: [g.DecodeJpeg(x, channels=3), g.ExtractJpegShape(x)],
    "small jpeg": lambda g, x: [g.DecodeJpeg(x, ratio=2), g.DecodeJpeg(x, ratio=4, channels=1)],
    "png": lambda g, x: [g.DecodePng(x, channels=4, dtype=np.uint16), g.DecodePng(x, channels=1)],
    "gif": lambda g, x: g.DecodeGif(x),
    "bmp": lambda g, x: g.DecodeImage(x, channels=3, dtype=np.float32),
    "wav": lambda g, x: g.DecodeWav(x, desired_channels=2),
    "csv": _csv,
    "tensor": lambda g, x: g.ParseTensor(x, out_type=np.float32),
    "text": _text,
    "number": lambda g, x: g.StringToNumber(x),
    "base64": lambda g, x: g.DecodeRaw(g.DecodeBase64(x), out_type=np.int16),
}


@cache
def _callables(folder: Path) -> list:
    g = Builder()
    x = g.input("x", [], "string")
    fetches = [build(g, x) for build in _DECODERS.values()]
    session = mmrt.Session(g.save(folder / "decoders.pb"))
    return [session.make_callable(each, [x]) for each in fetches]


def seeds(folder: Path) -> Iterator[bytes]:
    makers = {
        "jpeg": lambda d: codecs.jpeg(d, ("L", "RGB", "RGB", "CMYK")),
        "small jpeg": codecs.jpeg,
        "png": codecs.png,
        "gif": codecs.gif,
        "bmp": lambda d: codecs.bmp(d)["contents"],
        "wav": lambda d: encode_wav(d.array(d.size(9), d.size(2)), np.array(8000)),
        "csv": lambda d: d.pick(b'1.5,"a,""b",7', b",x,\n3"),
        "tensor": lambda d: _serialised(d.array(*d.shape())),
        "text": lambda d: ("İß é😀" * d.size(17)).encode(),
        "number": lambda d: d.pick(b" -1.5e3", b"0x1.8p3", b"nan(a)"),
        "base64": lambda d: b"AQIDBA==",
    }
    for number, name in enumerate(_DECODERS):
        files = {makers[name](Draw(seed)) for seed in range(16)}
        yield from (bytes([number]) + file for file in sorted(files) if len(file) < 4096)


def run(data: bytes, folder: Path) -> None:
    call = _callables(folder)[sum(data[:1]) % len(_DECODERS)]
    on_a_small_machine(lambda: call(data[1:]))
