"""WAV files, spectrograms and cepstra."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import round_half_away
from mmrt.ops.registry import Compute, op, plain_op, require

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")  # encoding, channels, frames per second, bytes per second and per frame, bits
_PCM, _FULL_SCALE = 1, 32768
_BLOCK_SAMPLES = 1 << 15  # frames are transformed in blocks that stay in the cache
_LEAST_ENERGY = np.float32(1e-12)


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, offset and declared size of each chunk of a WAV file."""
    require(data[:4] == b"RIFF" and data[8:12] == b"WAVE", "its input is not a WAV file")
    offset = 12
    while offset < len(data):
        require(offset + _CHUNK.size <= len(data), "the WAV file ends inside a chunk's header")
        name, size = _CHUNK.unpack_from(data, offset)
        yield name, offset + _CHUNK.size, size
        offset += _CHUNK.size + size


def _read_wav(data: bytes) -> tuple[Array, int]:
    samples, channels, rate = None, 0, 0
    for name, offset, size in _chunks(data):
        if name == b"fmt " and not channels:
            require(size in (16, 18) and offset + size <= len(data), "the WAV file's format chunk has a wrong size")
            encoding, channels, rate, per_second, per_frame, bits = _FORMAT.unpack_from(data, offset)
            require(encoding == _PCM and bits == 16, "only 16-bit PCM WAV files can be read")
            require(0 < per_frame == 2 * channels and per_second == per_frame * rate, "the WAV file's rates disagree")
        elif name == b"data":
            require(channels and samples is None, "the WAV file must have one data chunk, after its format")
            require(offset + size <= len(data), "the WAV file ends inside its samples")
            samples = np.frombuffer(data, "<i2", size // (2 * channels) * channels, offset).reshape(-1, channels)
    require(samples is not None, "the WAV file has no data chunk")
    assert samples is not None
    return samples, rate


@op("DecodeWav", returns="audio:float32 sample_rate:int32")
def decode_wav(*, desired_channels: int = -1, desired_samples: int = -1) -> Compute:
    require(min(desired_channels, desired_samples) >= -1, "desired_channels and desired_samples must be -1 or more")

    def compute(contents: Array) -> tuple[Array, Array]:
        samples, rate = _read_wav(contents.item())
        if desired_channels not in (-1, samples.shape[1]):
            samples = samples.take(np.arange(desired_channels), 1, mode="clip")
        audio = np.zeros((len(samples) if desired_samples < 0 else desired_samples, samples.shape[1]), np.float32)
        audio[: len(samples)] = samples[: len(audio)]
        audio *= np.float32(1 / _FULL_SCALE)
        return audio, np.array(rate, np.uint32).view(np.int32)

    return compute


@plain_op("EncodeWav", returns="string")
def encode_wav(audio: Array, sample_rate: Array) -> bytes:
    require(audio.ndim == 2 and 0 < audio.shape[1] < 1 << 15, f"{list(audio.shape)} is not [samples, channels]")
    rate, channels = sample_rate.item(), audio.shape[1]
    require(0 < 2 * channels * rate < 1 << 32 and audio.size < (1 << 31) - 22, "the audio does not fit a WAV file")
    samples = round_half_away((audio * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)).astype("<i2").tobytes()
    layout = _FORMAT.pack(_PCM, channels, rate, 2 * channels * rate, 2 * channels, 16)
    head = b"WAVE" + _CHUNK.pack(b"fmt ", len(layout)) + layout + _CHUNK.pack(b"data", len(samples))
    return _CHUNK.pack(b"RIFF", len(head) + len(samples)) + head + samples


@lru_cache(maxsize=8)
def _hann(size: int) -> Array:
    return np.hanning(size + 1)[:-1]


@op("AudioSpectrogram", returns="float32")
def audio_spectrogram(*, window_size: int, stride: int, magnitude_squared: bool = False) -> Compute:
    require(window_size > 1 and stride > 0, f"a window of {window_size} with a stride of {stride} is not valid")
    length = 1 << (window_size - 1).bit_length()
    block = max(_BLOCK_SAMPLES // length, 2)

    def compute(audio: Array) -> Array:
        require(audio.ndim == 2, "its input must be [samples, channels]")
        count = max((len(audio) - window_size) // stride + 1, 0)
        magnitudes = np.empty((audio.shape[1], count, length // 2 + 1), np.float32)
        # In float64, as a cepstrum takes the logarithm of bins that float32 would fill with rounding noise.
        padded = np.zeros((min(block, count), length))
        for channel in range(audio.shape[1] if count else 0):
            samples = audio[:, channel].astype(np.float64)
            frames = np.ndarray((count, window_size), np.float64, samples, 0, (8 * stride, 8))
            for start in range(0, count, block):
                some = frames[start : start + block]
                np.multiply(some, _hann(window_size), out=padded[: len(some), :window_size])
                spectrum = np.fft.rfft(padded[: len(some)]).astype(np.complex64)
                np.abs(spectrum, out=magnitudes[channel, start : start + block])
        return np.square(magnitudes, out=magnitudes) if magnitude_squared else magnitudes

    return compute


def _mel(hertz: Array | float) -> Array:
    return 1127 * np.log1p(np.divide(hertz, 700))


@lru_cache(maxsize=8)
def _mel_filters(bins: int, rate: int, low: float, high: float, count: int) -> tuple[slice, Array]:
    """Return the bins that count, and a triangle of weights over them for each channel."""
    require(bins > 1 and rate > 0, f"{bins} bins at a sample rate of {rate} are not a spectrum")
    step = 0.5 * rate / (bins - 1)
    used = slice(int(1.5 + low / step), int(high / step) + 1)
    places = (_mel(np.arange(bins)[used] * step) - _mel(low)) / (_mel(high) - _mel(low)) * (count + 1)
    return used, np.maximum(1 - abs(places[:, None] - np.arange(1, count + 1)), 0).astype(np.float32)


@op("Mfcc", returns="float32")
def mfcc(
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Compute:
    channels = filterbank_channel_count
    require(0 <= lower_frequency_limit < upper_frequency_limit, "its frequency limits must be in rising order from 0")
    require(0 < dct_coefficient_count <= channels, "dct_coefficient_count must be in [1, filterbank_channel_count]")
    angles = np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)) * (np.pi / channels)
    cosines = (np.sqrt(2 / channels) * np.cos(angles)).astype(np.float32)

    def compute(power: Array, sample_rate: Array) -> Array:
        require(power.ndim == 3, "its input must be [channels, frames, bins]")
        used, filters = _mel_filters(
            power.shape[2], sample_rate.item(), lower_frequency_limit, upper_frequency_limit, channels
        )
        if used.stop > power.shape[2]:  # the upper limit is above half the sample rate, and TensorFlow gives zeros
            return np.zeros((*power.shape[:2], dct_coefficient_count), np.float32)
        return np.log(np.maximum(np.sqrt(power[..., used]) @ filters, _LEAST_ENERGY)) @ cosines  # type: ignore[no-any-return]

    return compute
