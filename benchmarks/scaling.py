"""What a new input shape costs, how Python threads scale, and what forcing AVX2 costs."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.corpus import one_round
from benchmarks.probe import Feeds, Predict, load_case, start_mmrt
from benchmarks.runtimes import MODELS, call, prepare
from mmrt.executor._executor import instruction_sets
from mmrt.text import table

WINDOW = 0.4  # seconds over which throughput is counted


def seconds(predict: Predict, arrays: list[np.ndarray]) -> float:
    start = time.perf_counter()
    predict(*arrays)
    return time.perf_counter() - start


def other_shapes(feeds: Feeds) -> list[list[np.ndarray]]:
    """Return the feeds at other lengths, if they are tokens, or else in other batches."""
    if all(x.dtype.kind == "i" for x in feeds.values()):
        return [[np.resize(x, (1, tokens)) for x in feeds.values()] for tokens in (48, 96, 32, 128, 80, 16)]
    return [[np.repeat(x, batch, 0) for x in feeds.values()] for batch in (2, 3, 5, 6, 7)]


def extra_runs(stem: str) -> list[float]:
    """Return, for each new shape in turn, what its first run takes beyond a later one, in units of a later one."""
    feeds = load_case(stem)[0][0]
    time.sleep(0.2)  # NumPy's BLAS threads spin for a while after its import
    predict = start_mmrt(stem, 2, feeds)
    for _ in range(3):
        predict(*feeds.values())
    extras = []
    for other in other_shapes(feeds):
        first, *later = (seconds(predict, other) for _ in range(6))
        extras.append(first / statistics.median(later) - 1)
    return extras


def runs_per_window(predict: Predict, callers: int) -> float:
    def rate(_: int) -> float:
        start, runs = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < WINDOW:
            predict()
            runs += 1
        return runs / spent

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(rate, range(callers)))


def measure(stem: Path, rounds: int) -> list[str]:
    prepare(stem)
    feeds = load_case(str(stem))[0][0]
    extras = np.median([json.loads(call("scaling", "--child", stem)) for _ in range(rounds)], 0)
    alone = partial(start_mmrt(str(stem), 1, feeds), *feeds.values())
    gain = statistics.median(runs_per_window(alone, 2) / runs_per_window(alone, 1) for _ in range(rounds))
    runs = {}
    for name in instruction_sets()[:-1]:
        os.environ["MMRT_ISA"] = name
        runs[name] = partial(start_mmrt(str(stem), 2, feeds), *feeds.values())
        del os.environ["MMRT_ISA"]
    slower = [one_round(runs["avx2"]) / one_round(runs["avx512"]) for _ in range(rounds if "avx512" in runs else 0)]
    forced = f"{statistics.median(slower):.2f}x" if slower else ""
    return [stem.name, f"{np.median(extras):.2f}", f"{extras.max():.2f}", f"{gain:.2f}x", forced]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "onnx-minilm"])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(extra_runs(args.child)))
        return
    header = ["model", "a new shape, in extra runs", "the worst", "2 callers / 1", "AVX2 / AVX-512"]
    print(table(header, [measure(args.folder / name, args.rounds) for name in args.models], 4))


if __name__ == "__main__":
    main()
