"""The memory of several workers that serve one model: the PSS of the whole processes, summed, after inference."""

from __future__ import annotations

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.runtimes import PEERS, prepare
from mmrt.memory import areas_of
from mmrt.text import table


def measure(runtime: str, stem: Path, workers: int, threads: int) -> dict[str, float]:
    """Return megabytes. Each worker is a fresh interpreter, and has checked its answers."""
    command = [sys.executable, "-m", "benchmarks.probe", runtime, str(stem), str(threads), "--serve"]
    with ExitStack() as stack:
        started = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in range(workers)
        ]
        if not all(worker.stdout and worker.stdout.readline() == b"ready\n" for worker in started):
            raise SystemExit(f"a worker of {runtime} failed")
        areas = [area for worker in started for area in areas_of(worker.pid)]
    total = sum(area.proportional for area in areas)
    private = sum(area.anonymous for area in areas)
    model = sum(area.proportional - area.anonymous for area in areas if area.path.startswith(f"{stem.resolve()}."))
    parts = {"model file": model, "private": private, "libraries": total - model - private, "total": total}
    return {name: size / 1e6 for name, size in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ResNet50")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["litert"])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    prepare(stem := args.folder / args.model)
    sizes = {runtime: measure(runtime, stem, args.workers, args.threads) for runtime in ["mmrt", *args.peers]}
    rows = [
        [runtime, *(f"{size:.0f}" for size in parts.values()), f"{sizes['mmrt']['total'] / parts['total']:.2f}x"]
        for runtime, parts in sizes.items()
    ]
    print(f"{args.workers} workers on {args.model}, PSS in MB")
    print(table(["runtime", *sizes["mmrt"], "mmrt / this"], rows, 5))


if __name__ == "__main__":
    main()
