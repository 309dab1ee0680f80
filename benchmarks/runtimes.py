"""Time mmrt beside other runtimes, in fresh processes that take turns. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import mmrt
from benchmarks.probe import RUNTIMES
from mmrt.text import table


def call(module: str, *arguments: object) -> str:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"})
    if done.returncode:
        raise SystemExit(f"{' '.join(command[2:])} failed:\n{done.stderr[-1500:]}")
    return done.stdout


def prepare(stem: Path) -> None:
    """Export the model for every runtime, unless that was done before, and convert it afresh."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    if not stem.with_suffix(".y.npy").exists():
        call("export", stem.parent, stem.name)
    mmrt.convert(stem.with_suffix(".pb"), stem.with_suffix(".mmrt"))


def compare(stem: Path, runtimes: list[str], threads: int, rounds: int) -> list[list[object]]:
    prepare(stem)
    samples: dict[str, list[dict[str, float]]] = {runtime: [] for runtime in runtimes}
    for runtime in runtimes * (rounds + 1):
        samples[runtime].append(json.loads(call("probe", runtime, stem, threads).splitlines()[-1]))
    # The first round only brings each runtime's files into the page cache.
    medians = {
        name: [statistics.median(run[key] for run in runs[1:]) for key in runs[0]] for name, runs in samples.items()
    }
    rows: list[list[object]] = [[stem.name, name, *(f"{value:.4g}" for value in row)] for name, row in medians.items()]
    ours = medians.pop("mmrt")
    ratios = (f"{own / min(theirs):.2f}x" for own, *theirs in zip(ours, *medians.values(), strict=True))
    return [*rows, [stem.name, "mmrt / best peer", *ratios]] if medians else rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "minilm", "MobileNetV2", "ResNet50"])
    parser.add_argument("--peers", nargs="*", choices=list(RUNTIMES)[1:], default=list(RUNTIMES)[1:])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(Path(mmrt.__file__).parent, quiet=1)  # imports are timed, and pip compiled the peers
    rows = [
        row
        for name in args.models
        for row in compare(args.folder / name, ["mmrt", *args.peers], args.threads, args.rounds)
    ]
    print(table(["model", "runtime", "first answer ms", "latency ms", "private MiB"], rows, 3))


if __name__ == "__main__":
    main()
