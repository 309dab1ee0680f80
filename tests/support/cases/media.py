"""Images, boxes, audio and sequences."""

import io
import wave

import numpy as np
from ml_dtypes import bfloat16

from tests.support.cases import case

PIXELS = ("f4", "f4", "u1", "u1", "f2", "f8", "i1", "i2", "u2", "i4", "i8", bfloat16)


def images(d, dtypes=PIXELS[:-1], batch=None):
    shape = batch or d.size(2), d.size(17), d.size(17), d.pick(1, 2, 3, 3, 4, 7)
    return d.rng.uniform(0, 127, shape).astype(d.pick(*dtypes))


def size(d):
    return [d.size(33), d.size(33)]


@case("ResizeBilinear ResizeNearestNeighbor ResizeBicubic")
def _(d):
    flags = d.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return {"images": images(d, PIXELS), "size": size(d), **flags}


case("ResizeArea")(lambda d: {"images": images(d), "size": size(d), "align_corners": d.chance()})


@case("ScaleAndTranslate")
def _(d):
    x, new = images(d), size(d)
    moved = {"scale": d.rng.uniform(0.2, 3, 2).astype("f"), "translation": d.array(2)}
    fitted = {"scale": np.float32(new) / np.float32(x.shape[1:3]), "translation": [0.0, 0.0]}
    kernel = d.pick("lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic")
    return {"images": x, "size": new, "kernel_type": kernel, "antialias": d.chance(), **d.pick(moved, fitted)}


@case("CropAndResize")
def _(d):
    count = d.pick(0, 1, 5, 9)
    boxes = d.rng.integers(-1, 6, (count, 4)) / 4 if d.chance() else d.rng.uniform(-0.2, 1.2, (count, 4))
    return {
        "image": images(d, batch=2),
        "boxes": boxes.astype("f"),
        "box_ind": d.rng.integers(0, 2, count, "i4"),
        "crop_size": size(d),
        "method": d.pick("bilinear", "bilinear", "nearest"),
        "extrapolation_value": d.pick(0.0, -3.5),
    }


def patches(d, rank):
    def sizes():
        return [1, *(d.size(3) for _ in range(rank)), 1]

    x = d.array(2, *d.rng.integers(7, 10, rank), d.size(3), dtype=d.pick("f4", "f8", "i4"))
    window = {"ksizes": sizes(), "strides": sizes(), "padding": d.pick("SAME", "VALID")}
    return {"images": x, "rates": sizes(), **window} if rank == 2 else {"input": x, **window}


case("ExtractImagePatches")(lambda d: patches(d, 2))
case("ExtractVolumePatches")(lambda d: patches(d, 3))


def detections(d, **thresholds):
    """Boxes on a coarse grid and few distinct scores, so that there are ties, flipped boxes and empty ones."""
    count = d.pick(0, 1, 7, 40, 300)
    boxes = d.rng.integers(0, 6, (count, 4)) if d.chance() else d.rng.random((count, 4))
    scores = d.rng.integers(-2, 9, count) / 8 if d.chance() else d.rng.standard_normal(count)
    scores[d.rng.random(count) < 0.05] = d.pick(np.nan, -np.inf, 0)
    return {
        "boxes": boxes.astype("f"),
        "scores": scores.astype("f"),
        "max_output_size": d.pick(0, 3, 50, 400),
        "iou_threshold": d.pick(0.0, 0.25, 0.5, 0.7, 1.0),
        **thresholds,
    }


def floor(d):
    return d.pick(-np.inf, 0.0, 0.25)


case("NonMaxSuppression")(detections)


@case("NonMaxSuppressionV2")
def _(d):
    drawn, dtype = detections(d), d.pick("f4", "f4", "f2")
    return {**drawn, **{name: np.asarray(drawn[name], dtype) for name in ("boxes", "scores", "iou_threshold")}}


case("NonMaxSuppressionV3")(lambda d: detections(d, score_threshold=floor(d)))
case("NonMaxSuppressionV4")(lambda d: detections(d, score_threshold=floor(d), pad_to_max_output_size=d.chance()))
case("NonMaxSuppressionV5")(
    lambda d: detections(
        d, score_threshold=floor(d), soft_nms_sigma=d.pick(0.0, 0.1, 0.5), pad_to_max_output_size=d.chance()
    )
)


@case("NonMaxSuppressionWithOverlaps")
def _(d):
    drawn = detections(d, score_threshold=floor(d))
    count = len(drawn.pop("boxes"))
    overlaps = (d.rng.integers(0, 5, (count, count)) / 4).astype("f")
    return {"overlaps": overlaps, "overlap_threshold": drawn.pop("iou_threshold"), **drawn}


@case("CombinedNonMaxSuppression")
def _(d):
    batch, count, classes = d.size(3), d.size(65), d.size(9)
    return {
        "boxes": d.rng.uniform(-0.2, 1.2, (batch, count, d.pick(1, classes), 4)).astype("f"),
        "scores": d.rng.uniform(-5, d.pick(-0.5, 5), (batch, count, classes)).astype("f"),
        "max_output_size_per_class": d.size(17),
        "max_total_size": d.size(65),
        "iou_threshold": d.pick(0.1, 0.5),
        "score_threshold": d.pick(-np.inf, 0.0, 4.0),
        "pad_per_class": d.chance(),
        "clip_boxes": d.chance(),
    }


@case("DecodeWav")
def _(d):
    file, channels = io.BytesIO(), d.size(3)
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, d.pick(8000, 44100), 0, "NONE", ""))
        writer.writeframes(d.rng.bytes(2 * channels * d.pick(0, 5, 40)))
    data, at = file.getvalue(), d.pick(12, 36, 999)
    data = data[:at] + d.pick(b"", b"JUNK\4\0\0\0abcd") + data[at:]
    return {"contents": data, "desired_channels": d.pick(-1, 1, 2, 4), "desired_samples": d.pick(-1, 3, 60)}


case("EncodeWav")(lambda d: {"audio": d.array(d.size(), d.size(3)) / 4, "sample_rate": d.pick(8000, 44100)})
case("AudioSpectrogram")(
    lambda d: {
        "input": d.array(d.pick(700, 701, 9000), d.size(2)),
        "window_size": d.pick(2, 7, 64, 480, 700),
        "stride": d.pick(3, 160, 800),
        "magnitude_squared": d.chance(),
    }
)
case("Mfcc")(
    lambda d: {
        "spectrogram": d.array(d.size(2), d.size(9), d.pick(33, 257, 513)) ** 2 * d.pick(0, 1, 1, 1e4),
        "sample_rate": d.pick(8000, 16000, 22050),
        "upper_frequency_limit": d.pick(4000.0, 7600.0, 8000.0),
        "lower_frequency_limit": d.pick(0.0, 20.0, 300.0),
        "filterbank_channel_count": d.pick(13, 40),
        "dct_coefficient_count": d.size(13),
    }
)


def lstm(d, sequence, **attributes):
    steps, batch, depth, cells = d.size(5), d.size(3), d.size(9), d.size(9)
    return {
        **({"seq_len_max": steps, "x": d.array(steps, batch, depth)} if sequence else {"x": d.array(batch, depth)}),
        **{name: d.array(batch, cells) for name in ("cs_prev", "h_prev")},
        **{name: d.array(cells) / 4 for name in ("wci", "wcf", "wco")},
        "w": d.array(depth + cells, 4 * cells) / 16,
        "b": d.array(4 * cells) / 4,
        "cell_clip": d.pick(-1.0, 0.0, 0.5, 3.0),
        "use_peephole": d.chance(),
        **attributes,
    }


case("BlockLSTM")(lambda d: lstm(d, True, forget_bias=d.pick(0.0, 1.0)))
case("BlockLSTMV2")(lambda d: lstm(d, True))
case("LSTMBlockCell")(lambda d: lstm(d, False, forget_bias=d.pick(0.0, 1.0)))


@case("GRUBlockCell")
def _(d):
    batch, depth, cells = d.size(3), d.size(9), d.size(9)
    return {
        "x": d.array(batch, depth),
        "h_prev": d.array(batch, cells),
        "w_ru": d.array(depth + cells, 2 * cells) / 16,
        "w_c": d.array(depth + cells, cells) / 16,
        "b_ru": d.array(2 * cells),
        "b_c": d.array(cells),
    }


def colours(d, low=0.0):
    shape = *d.shape(0, 1), d.size(5), d.size(5), 3
    return (d.rng.integers(0, 3, shape) / 2 if d.chance() else d.rng.uniform(low, 1, shape)).astype("f")


case("RGBToHSV HSVToRGB")(lambda d: {"images": colours(d, -0.5).astype(d.pick("f4", "f8"))})
case("AdjustHue")(lambda d: {"images": colours(d, -0.5) * d.pick(1, 255), "delta": d.rng.uniform(-1, 1)})
case("AdjustSaturation")(lambda d: {"images": colours(d) * d.pick(1, 255), "scale": d.pick(0.0, 0.4, 3.0)})
case("AdjustContrastv2")(lambda d: {"images": images(d, ["f4"]), "contrast_factor": d.pick(0.0, 0.4, -3.0)})


def projection(d, **more):
    x = images(d, ("f4", "f8", "u1", "i4"))
    numbers = d.rng.integers(-8, 9, (d.pick(1, len(x)), 8)) / [4, 4, 0.5, 4, 4, 0.5, 64, 64]
    return {
        "images": x,
        "transforms": numbers.astype("f"),
        "output_shape": size(d),
        "interpolation": d.pick("NEAREST", "BILINEAR"),
        "fill_mode": d.pick("CONSTANT", "NEAREST", "REFLECT", "WRAP"),
        **more,
    }


case("ImageProjectiveTransformV2")(projection)
case("ImageProjectiveTransformV3")(lambda d: projection(d, fill_value=d.pick(0.0, 7.5)))


def logits(d, **attributes):
    steps, batch = d.pick(4, 9, 20), d.size(3)
    inputs = d.array(steps, batch, d.pick(3, 5, 9), dtype=d.pick("f4", "f8"))
    lengths = d.rng.integers(3, steps + 1, batch, "i4")
    return {"inputs": inputs, "sequence_length": lengths, "merge_repeated": d.chance(), **attributes}


@case("CTCGreedyDecoder")
def _(d):
    drawn = logits(d, blank_index=d.pick(-1, 0, -2))
    drawn["inputs"][1, 0, d.pick(0, 1)] = d.pick(0, np.nan)
    return drawn


case("CTCBeamSearchDecoder")(lambda d: logits(d, beam_width=d.pick(3, 10, 100), top_paths=d.size(3)))
