"""Export Hugging Face models to ONNX with each of torch's exporters, and check that mmrt gives torch's answers.

python -m benchmarks.torch_exports FOLDER [NAME]...

Every batch size, length and length of the past is open. Each model is checked at sizes that its exporter never saw.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import mmrt

Feeds = dict[str, np.ndarray]
Axes = dict[int, str]  # the open ones, by name

EXPORTERS = ("dynamo", "torchscript")
TOKENS: Axes = {0: "batch", 1: "length"}
PAST: Axes = {0: "batch", 2: "past"}


class Sizes(NamedTuple):
    batch: int
    length: int = 1
    past: int = 0


class Encoder(torch.nn.Module):
    """A model of text, from ids and a mask to its first output. The other tasks change what is fed and given."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model.eval(), model.config
        self.rng = np.random.default_rng(0)

    def axes(self) -> dict[str, Axes]:
        return {"input_ids": TOKENS, "attention_mask": TOKENS}

    def ids(self, sizes: Sizes) -> np.ndarray:
        return self.rng.integers(5, min(self.config.vocab_size, 20_000), sizes[:2])

    def feeds(self, sizes: Sizes) -> Feeds:
        """The first row is whole, and the others are padded."""
        lengths = np.array([sizes.length, *self.rng.integers(1, sizes.length + 1, sizes.batch - 1)])
        return {"input_ids": self.ids(sizes), "attention_mask": (np.arange(sizes.length) < lengths[:, None]) * 1}

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return (self.model(**dict(zip(self.axes(), inputs, strict=True)))[0],)

    def answers(self, feeds: Feeds) -> list[np.ndarray]:
        with torch.no_grad():
            return [result.numpy() for result in self(*map(torch.from_numpy, feeds.values()))]


class Images(Encoder):
    def axes(self) -> dict[str, Axes]:
        return {"pixel_values": {0: "batch"}}

    def feeds(self, sizes: Sizes) -> Feeds:
        side = getattr(self.config, "image_size", 224)
        return {"pixel_values": self.rng.uniform(-1, 1, (sizes.batch, 3, side, side)).astype(np.float32)}


class Speech(Encoder):
    """Whisper's encoder."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.get_encoder())

    def axes(self) -> dict[str, Axes]:
        return {"input_features": {0: "batch"}}

    def feeds(self, sizes: Sizes) -> Feeds:
        shape = sizes.batch, self.config.num_mel_bins, 2 * self.config.max_source_positions
        return {"input_features": self.rng.uniform(-1, 1, shape).astype(np.float32)}


class Decoder(Encoder):
    """From new ids and the keys and values of the past, to the logits and the longer past."""

    def names(self, kind: str) -> list[str]:
        return [f"{kind}.{layer}.{part}" for layer in range(self.config.num_hidden_layers) for part in ("key", "value")]

    def axes(self) -> dict[str, Axes]:
        return {"input_ids": TOKENS, "attention_mask": {0: "batch", 1: "total"}} | dict.fromkeys(
            self.names("past"), PAST
        )

    def states(self, kind: str, batch: int, length: int) -> Feeds:
        heads = self.config.num_attention_heads
        shape = batch, heads, length, self.config.hidden_size // heads
        return {name: self.rng.standard_normal(shape, np.float32) for name in self.names(kind)}

    def feeds(self, sizes: Sizes) -> Feeds:
        mask = np.ones((sizes.batch, sizes.past + sizes.length), np.int64)
        return {"input_ids": self.ids(sizes), "attention_mask": mask} | self.states("past", sizes.batch, sizes.past)

    def forward(self, ids: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        cache = _cache(past)
        return self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits, *_states(cache)


class SpeechDecoder(Decoder):
    """Whisper's decoder, which is also fed the keys and values of what the encoder heard."""

    def axes(self) -> dict[str, Axes]:
        heard = {name: {0: "batch"} for name in self.names("heard")}
        return {"input_ids": TOKENS} | dict.fromkeys(self.names("past"), PAST) | heard

    def feeds(self, sizes: Sizes) -> Feeds:
        heard = self.states("heard", sizes.batch, self.config.max_source_positions)
        return {"input_ids": self.ids(sizes)} | self.states("past", sizes.batch, sizes.past) | heard

    def forward(self, ids: Any, *states: Any) -> tuple[Any, ...]:
        past, heard = _cache(states[: len(states) // 2]), _cache(states[len(states) // 2 :])
        cache = transformers.EncoderDecoderCache(past, heard)
        cache.is_updated = dict.fromkeys(range(len(past.layers)), True)
        unread = torch.zeros(ids.shape[0], self.config.max_source_positions, self.config.hidden_size)
        return self.model(decoder_input_ids=ids, encoder_outputs=(unread,), past_key_values=cache).logits, *_states(
            past
        )


def _cache(states: tuple[Any, ...]) -> Any:
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        cache.update(keys, values, layer)
        cache.layers[layer].keys, cache.layers[layer].values = keys, values  # and not their join with an empty vector
    return cache


def _states(cache: Any) -> list[Any]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


class Model(NamedTuple):
    repository: str
    loader: str  # a class of transformers
    task: Callable[[Any], Encoder]

    def load(self) -> Encoder:
        return self.task(getattr(transformers, self.loader).from_pretrained(self.repository))


MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "BertModel", Encoder),
    "bert": Model("google-bert/bert-base-uncased", "BertModel", Encoder),
    "cross-encoder": Model("cross-encoder/ms-marco-MiniLM-L6-v2", "BertForSequenceClassification", Encoder),
    "vit": Model("google/vit-base-patch16-224", "ViTForImageClassification", Images),
    "resnet-50": Model("microsoft/resnet-50", "ResNetForImageClassification", Images),
    "whisper-encoder": Model("openai/whisper-tiny", "WhisperForConditionalGeneration", Speech),
    "whisper-decoder": Model("openai/whisper-tiny", "WhisperForConditionalGeneration", SpeechDecoder),
    "distilgpt2": Model("distilbert/distilgpt2", "GPT2LMHeadModel", Decoder),
}


def export(task: Encoder, path: Path, exporter: str = "dynamo") -> None:
    feeds, axes = task.feeds(Sizes(2, 3, 5)), task.axes()
    outputs = ["output", *(task.names("present") if isinstance(task, Decoder) else ())]
    if exporter == "dynamo":
        named = [axes[name] for name in feeds]
        leading = task.forward.__code__.co_argcount - 1  # the rest arrive as one tuple
        options = {"dynamic_shapes": (*named[:leading], tuple(named[leading:])), "external_data": False}
    else:
        options = {"dynamic_axes": axes, "dynamo": False, "opset_version": 17}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(
            task.eval(), inputs, path, input_names=[*feeds], output_names=outputs, verbose=False, **options
        )


def distance(task: Encoder, path: Path, precision: str = "float32") -> float:
    """Convert an export, and return how far its worst answer is from torch's, over the largest of that one's values."""
    mmrt.convert(path, path.with_suffix(".mmrt"), precision=precision)
    worst = 0.0
    with mmrt.Session(path.with_suffix(".mmrt")) as session:
        for sizes in (Sizes(1, 7, 2), Sizes(3, 4, 9), Sizes(1, 1, 11)):
            feeds = task.feeds(sizes)
            for got, want in zip(session.run(None, feeds), task.answers(feeds), strict=True):
                assert got.shape == want.shape, f"{got.shape} for {want.shape}"
                worst = np.maximum(worst, np.abs(got - want).max() / np.abs(want).max())
    return float(worst)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        task = MODELS[name].load()
        for exporter in EXPORTERS:
            if not (path := folder / f"{name}.{exporter}.onnx").exists():
                export(task, path, exporter)
            print(f"{name:16}{exporter:12}{distance(task, path):10.1e}", flush=True)


if __name__ == "__main__":
    main()
