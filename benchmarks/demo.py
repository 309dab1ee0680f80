"""Build a MobileNetV2, convert it, and serve it from four worker processes.

python -m benchmarks.demo
"""

from __future__ import annotations

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

WORKERS, REQUESTS = 4, 100


def serve(path: str, turn: Any, everyone: Any) -> dict[str, float]:
    """One worker. Each starts and is timed alone, so that the figures do not depend on the number of cores."""
    import mmrt.memory

    image = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    everyone.wait()
    with turn:
        before, began = mmrt.memory.process_memory(), time.perf_counter()
        predict = mmrt.Session(package := mmrt.open(path)).make_callable("probabilities:0", ["image:0"])
        answer = int(predict(image).argmax())
        times = [began, time.perf_counter()]
        for _ in range(REQUESTS):
            predict(image)
            times.append(time.perf_counter())
    everyone.wait()
    after, weights = mmrt.memory.process_memory(), package.memory()
    everyone.wait()  # nobody unmaps until all have counted their share
    first, *later = np.diff(times) * 1e3
    return {
        "class": answer,
        "first answer ms": first,
        "latency ms": statistics.median(later),
        "private MB": (after.private - before.private) / 1e6,
        "shared MB": weights.resident / 1e6,
        "its share MB": weights.proportional / 1e6,
    }


def main() -> None:
    import mmrt
    from benchmarks.mobilenet import mobilenet_v2
    from mmrt.text import table

    spawn = multiprocessing.get_context("spawn")  # workers inherit nothing, so what they share is the page cache
    with tempfile.TemporaryDirectory() as folder, spawn.Manager() as manager:
        package = Path(folder, "mobilenet.mmrt")
        print(mmrt.convert(mobilenet_v2().save(Path(folder, "mobilenet.pb")), package))
        arguments = str(package), manager.Lock(), manager.Barrier(WORKERS, timeout=300)
        with ProcessPoolExecutor(WORKERS, spawn) as pool:
            rows = [job.result() for job in [pool.submit(serve, *arguments) for _ in range(WORKERS)]]
    cells = [[number, *(f"{value:.4g}" for value in row.values())] for number, row in enumerate(rows, 1)]
    print(f"\n{table(['worker', *rows[0]], cells, len(rows[0]))}\n")
    print(
        f"{WORKERS} workers each read {rows[0]['shared MB']:.1f} MB of weights, and together hold "
        f"{sum(row['its share MB'] for row in rows):.1f} MB for them."
    )


if __name__ == "__main__":
    main()
