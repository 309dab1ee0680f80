"""Time mmrt beside other runtimes, in fresh processes that take turns. docs/performance.md gives the method.

A case is a model's name. NAME@8 has a batch of 8, minilm@1x256 has 256 tokens, and NAME/1 has one thread. A name
that starts with "onnx-" is torch's export of a Hugging Face model, and any other a TensorFlow graph.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import mmrt
from benchmarks.probe import RUNTIMES, model_of
from mmrt.text import table

MODELS = ["mlp", "minilm", "MobileNetV2", "ResNet50"]
PEERS = [name for name in RUNTIMES if not name.startswith("mmrt")]
_ONNX = "minilm@1x12 minilm minilm@mixed minilm@16x128 bert vit resnet-50 distilgpt2 whisper-decoder"
SUITES = {
    "onnx": [f"onnx-{case}" for case in _ONNX.split()],
    "main": MODELS,
    # No VGG, whose export for the peers takes over 18 GB of memory.
    "applications": """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet
        MobileNetV3Large MobileNetV3Small NASNetMobile ResNet50V2 Xception""".split(),  # noqa: SIM905
    "variants": [*(name + way for name in MODELS for way in ("/1", "@8", "@32")), "minilm@1x8", "minilm@1x256"],
}


def call(module: str, *arguments: object) -> str:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"})
    if done.returncode:
        raise SystemExit(f"{' '.join(command[2:])} failed:\n{done.stderr[-1500:]}")
    return done.stdout


def prepare(stem: Path, variants: Sequence[str] = ()) -> None:
    """Export the model and its `variants` for every runtime, unless that was done before, and convert it afresh."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    is_onnx = stem.name.startswith("onnx-")
    if not all(Path(f"{case}.npz").exists() for case in (stem, *(f"{stem}@{sizes}" for sizes in variants))):
        call("export_onnx" if is_onnx else "export", stem.parent, stem.name, *variants)
    mmrt.convert(stem.with_suffix(".onnx" if is_onnx else ".pb"), stem.with_suffix(".mmrt"))


def compare(stem: Path, runtimes: list[str], threads: int, rounds: int) -> dict[str, list[float]]:
    """Return the first answer, latency, private memory and error of each runtime that can run the model. mmrt must."""
    samples: dict[str, list[dict[str, float]]] = {}
    for runtime in runtimes:  # this round also makes each runtime's cache, and brings its files into the page cache
        try:
            call("probe", runtime, stem, threads)
            samples[runtime] = []
        except SystemExit as failure:
            if runtime.startswith("mmrt"):
                raise
            print(
                f"{runtime} is left out of {stem.name}: {str(failure).strip().splitlines()[-1]:.200}", file=sys.stderr
            )
    for runtime in list(samples) * rounds:
        samples[runtime].append(json.loads(call("probe", runtime, stem, threads).splitlines()[-1]))
    return {name: [statistics.median(run[key] for run in runs) for key in runs[0]] for name, runs in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["onnx", "main"], help=f"cases, or the suites {', '.join(SUITES)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[name for name in PEERS if name != "tensorflow"])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the ratios to this .svg or .png")
    args = parser.parse_args()
    compileall.compile_dir(Path(mmrt.__file__).parent, quiet=1)  # imports are timed, and pip compiled the peers
    cases = [case for name in args.cases for case in SUITES.get(name, [name])]
    inputs = [case.partition("/")[0] for case in cases]
    rows, ratios = [], {}
    for case, stem in zip(cases, inputs, strict=True):
        model = model_of(stem)
        prepare(args.folder / model, [each.partition("@")[2] for each in inputs if each.startswith(f"{model}@")])
        threads = int(case.partition("/")[2] or args.threads)
        if model.startswith("onnx-"):
            runtimes = ["mmrt", "mmrt.ort", *(name for name in args.peers if name.startswith(("onnx", "openvino")))]
        else:
            runtimes = ["mmrt", *args.peers]
        medians = {name: row[:3] for name, row in compare(args.folder / stem, runtimes, threads, args.rounds).items()}
        best = map(min, zip(*(row for name, row in medians.items() if name in PEERS), strict=True))
        ratios[case] = [own / theirs for own, theirs in zip(medians["mmrt"], best, strict=True)]
        rows += [[case, name, *(f"{value:.4g}" for value in row)] for name, row in medians.items()]
        rows.append([case, "mmrt / best peer", *(f"{ratio:.2f}x" for ratio in ratios[case])])
    print(table(["case", "runtime", "first answer ms", "latency ms", "private MiB"], rows, 3))
    if args.chart:
        from benchmarks.chart import draw

        draw(ratios, ["first answer", "latency", "private memory"], args.chart)


if __name__ == "__main__":
    main()
