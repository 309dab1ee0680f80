"""Load published Hugging Face models in several workers at once, with mmrt and with transformers alone.

python -m benchmarks.published [MODEL]... [--dtype float32]

Every worker must give transformers' answer: the logits, and the tokens of a model that can generate.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import mmrt.torch
from mmrt.memory import areas_of, process_memory
from mmrt.text import table

MODELS = [
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
]
FILES = ["config.json", "generation_config.json", "model.safetensors"]
INPUT_SHAPES = {"pixel_values": (1, 3, 224, 224), "input_features": (1, 80, 3000)}
NEW_TOKENS = 8


class Report(NamedTuple):
    answer: Any
    seconds: float
    private: int


def answer_of(model: Any) -> Any:
    """Return the logits, as a vector, followed by any tokens that it generates."""
    torch.manual_seed(0)
    shape = INPUT_SHAPES.get(model.main_input_name)
    given = torch.arange(100, 116)[None] if shape is None else torch.randn(shape).to(model.dtype)
    decoder = {"decoder_input_ids": torch.tensor([[1, 4]])} if model.config.is_encoder_decoder else {}
    parts = [model(given, **decoder).logits]
    if model.can_generate():
        parts.append(model.generate(given, max_new_tokens=NEW_TOKENS))
    return np.concatenate([part.float().numpy().ravel() for part in parts])


def serve(load: Callable[[], Any], parent: Connection) -> None:
    """Load the model, answer once, report, and stay until the parent has measured."""
    torch.set_num_threads(1)
    before, began = process_memory().private, time.perf_counter()
    model = load()
    seconds, private = time.perf_counter() - began, process_memory().private - before
    with torch.no_grad():
        for parameter in model.parameters():  # as a long day's requests would
            parameter.sum()
        parent.send(Report(answer_of(model), seconds, private))
    parent.recv()


def measure(load: Callable[[], Any], workers: int, places: tuple[str, ...]) -> tuple[list[Report], int]:
    """Return the workers' reports, and the bytes that they take together of files whose paths start with `places`."""
    context = multiprocessing.get_context("fork")  # which spares each the imports. No weight is loaded yet
    started = {}
    for _ in range(workers):
        ours, theirs = context.Pipe()
        started[ours] = context.Process(target=serve, args=(load, theirs), daemon=True)
        started[ours].start()
        theirs.close()
    reports = [pipe.recv() for pipe in started]
    areas = [area for worker in started.values() for area in areas_of(worker.pid or 0)]
    for pipe, worker in started.items():
        pipe.send(None)
        worker.join()
    return reports, sum(area.proportional - area.anonymous for area in areas if area.path.startswith(places))


def compare(name: str, dtype: str, workers: int, home: str) -> list[str]:
    folder = snapshot_download(name, allow_patterns=FILES)
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    weights = os.path.realpath(os.path.join(folder, "model.safetensors"))
    theirs = partial(model_class.from_pretrained, folder, dtype=dtype)
    ours = partial(mmrt.torch.from_pretrained, model_class, folder, dtype=dtype)
    row, expected = [name.rpartition("/")[2], f"{os.path.getsize(weights) / 1e6:.0f}"], None
    for load in (theirs, ours, ours):
        reports, mapped = measure(load, workers, (weights, home))
        expected = reports[0].answer if expected is None else expected
        for report in reports:
            np.testing.assert_allclose(report.answer, expected, rtol=1e-5, atol=1e-3)
        private, seconds = max(each.private for each in reports), max(each.seconds for each in reports)
        row.append(f"{mapped / 1e6:.0f} / {private / 1e6:.0f} / {seconds:.2f}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--dtype", default="auto", help="of the model; by default, that of the file")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        home = os.path.realpath(folder)
        os.environ.update(MMRT_STAGE=home, XDG_CACHE_HOME=home)  # so that no earlier copy is found
        rows = [compare(name, args.dtype, args.workers, home) for name in args.models]
    print(f"{args.workers} workers: mapped weights in all, MB / private to each, MB / load, s")
    print(table(["model", "file, MB", "transformers", "mmrt, first on this host", "mmrt, later"], rows, 4))


if __name__ == "__main__":
    main()
