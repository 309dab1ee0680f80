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
from benchmarks.probe import FEED, Predict, load_case, start_mmrt
from benchmarks.runtimes import MODELS, call, prepare
from mmrt.executor._executor import instruction_sets
from mmrt.text import table

WINDOW = 0.4  # seconds over which throughput is counted


def seconds(predict: Predict, x: np.ndarray) -> float:
    start = time.perf_counter()
    predict(x)
    return time.perf_counter() - start


def extra_runs(stem: str) -> list[float]:
    """Return, for each new shape in turn, what its first run takes beyond a later one, in units of a later one."""
    x = load_case(stem)[0][0][FEED]
    time.sleep(0.2)  # NumPy's BLAS threads spin for a while after its import
    predict = start_mmrt(stem, 2, {FEED: x})
    for _ in range(3):
        predict(x)
    lengths = [np.resize(x, (1, tokens)) for tokens in (48, 96, 32, 128, 80, 16)]
    extras = []
    for other in lengths if x.dtype.kind == "i" else [np.repeat(x, batch, 0) for batch in (2, 3, 5, 6, 7)]:
        first, *later = (seconds(predict, other) for _ in range(6))
        extras.append(first / statistics.median(later) - 1)
    return extras


def runs_per_window(predict: Predict, x: np.ndarray, callers: int) -> float:
    def rate(_: int) -> float:
        start, runs = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < WINDOW:
            predict(x)
            runs += 1
        return runs / spent

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(rate, range(callers)))


def measure(stem: Path, rounds: int) -> list[str]:
    prepare(stem)
    x = load_case(str(stem))[0][0][FEED]
    extras = np.median([json.loads(call("scaling", "--child", stem)) for _ in range(rounds)], 0)
    alone = start_mmrt(str(stem), 1, {FEED: x})
    gain = statistics.median(runs_per_window(alone, x, 2) / runs_per_window(alone, x, 1) for _ in range(rounds))
    runs = {}
    for name in instruction_sets()[:-1]:
        os.environ["MMRT_ISA"] = name
        runs[name] = partial(start_mmrt(str(stem), 2, {FEED: x}), x)
        del os.environ["MMRT_ISA"]
    slower = [one_round(runs["avx2"]) / one_round(runs["avx512"]) for _ in range(rounds if "avx512" in runs else 0)]
    forced = f"{statistics.median(slower):.2f}x" if slower else ""
    return [stem.name, f"{np.median(extras):.2f}", f"{extras.max():.2f}", f"{gain:.2f}x", forced]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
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
