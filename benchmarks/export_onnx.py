"""Export a Hugging Face model with torch's default exporter, and save requests to time it on.

python -m benchmarks.export_onnx FOLDER onnx-NAME [LOAD]...

NAME is one of `torch_exports.MODELS`. The case onnx-NAME is one text of 64 tokens, one image, or a decoder's first step
after 8 tokens. Each LOAD adds the case onnx-NAME@LOAD: a batch such as 8 or 16x128, or `mixed`, which is 60 padded
requests of 1 to 8 texts and 4 to 128 tokens.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from benchmarks.probe import save_case
from benchmarks.torch_exports import MODELS, Decoder, Sizes, export

_MIXED_REQUESTS = 60
_MIXED_BATCHES = 1, 1, 1, 1, 2, 3, 5, 8


def _mixed() -> list[Sizes]:
    rng = np.random.default_rng(0)
    texts = [rng.lognormal(3.3, 0.7, rng.choice(_MIXED_BATCHES)).clip(4, 128) for _ in range(_MIXED_REQUESTS)]
    return [Sizes(len(lengths), int(lengths.max())) for lengths in texts]


def main(folder: str, name: str, *loads: str) -> None:
    task, stem = MODELS[name.removeprefix("onnx-")].load(), Path(folder, name)
    if not stem.with_suffix(".onnx").exists():
        export(task, stem.with_suffix(".onnx"))
    cases = {f"{stem}": [Sizes(1, 1, 8) if isinstance(task, Decoder) else Sizes(1, 64)]}
    for load in loads:
        cases[f"{stem}@{load}"] = _mixed() if load == "mixed" else [Sizes(*map(int, load.split("x")))]
    for case, sizes in cases.items():
        requests = [*map(task.feeds, sizes)]
        save_case(case, requests, task.answers(requests[0])[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
