"""What several workers, or many callers, cost. docs/performance.md gives the method.

python -m benchmarks.workers [MODEL]    the memory of bare workers that have run a model
python -m benchmarks.workers --service  the memory and the start of examples/service, and of the same on ONNX Runtime
python -m benchmarks.workers --batcher  the throughput of concurrent requests to MiniLM, with a Batcher and without
"""

from __future__ import annotations

import argparse
import asyncio
import compileall
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mmrt
from benchmarks.loopback import each_worker, eventually, serving
from benchmarks.runtimes import PEERS, prepare
from mmrt.memory import areas_of
from mmrt.text import table

SERVED = {
    "embedder": ("onnx-minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    "reranker": ("onnx-cross-encoder", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}
# The app, and the kind of file that it is given.
SERVICES = {
    "ONNX Runtime": ("benchmarks.service_on_ort:app", ".onnx"),
    "mmrt": ("examples.service.app:app", ".mmrt"),
    "mmrt, unconverted": ("examples.service.app:app", ".onnx"),
}
WORDS = "a model is ready when its file is mapped and all workers share one copy of it".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS * 3)[:length] for length in range(40, 240, 25)]  # of 10 to 55 tokens
CALLERS, TOKENS, SECONDS, LONE_CALLS = 32, 12, 0.7, 1000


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


def start_service(app: str, models: Path, options: list[str], workers: int) -> tuple[float, float, list[Any]]:
    """Return the seconds until every worker is ready, the megabytes of all processes after traffic, and the answers."""
    began, log = time.perf_counter(), models / "log"
    with serving("gunicorn", app, [*options, f"--workers={workers}"], log, MODELS=str(models)) as server:
        eventually(lambda: log.read_text().count("startup complete") == workers, 120)
        seconds = time.perf_counter() - began
        with each_worker(server.port, workers) as clients:
            for client, count in itertools.product(clients.values(), (1, 1, 3, len(TEXTS))):
                embedded = client.call("/embed", {"texts": TEXTS[:count]})[1]["embeddings"]
                scored = client.call("/rerank", {"query": TEXTS[0], "texts": TEXTS[:count]})[1]["scores"]
            size = sum(area.proportional for pid in (server.process.pid, *clients) for area in areas_of(pid))
    return seconds, size / 1e6, [embedded, scored]


def compare_services(folder: Path, scratch: Path, workers: int, rounds: int) -> None:
    from huggingface_hub import hf_hub_download

    compileall.compile_dir(Path(mmrt.__file__).parent, quiet=1)  # as an install does
    for name, (stem, repository) in SERVED.items():
        prepare(folder / stem)
        for suffix in (".onnx", ".mmrt"):
            (version := scratch / suffix[1:] / name / "1").mkdir(parents=True)
            shutil.copyfile((folder / stem).with_suffix(suffix), version / f"model{suffix}")
            shutil.copyfile(hf_hub_download(repository, "tokenizer.json"), version / "tokenizer.json")
    rows, expected = [], None
    for options in (["--preload"], []):
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in SERVICES}
        for turn in range(rounds + 1):  # the first, of one worker, makes the host's copies and fills the page cache
            for name, (app, suffix) in SERVICES.items():
                seconds, size, answers = start_service(app, scratch / suffix[1:], options, workers if turn else 1)
                for got, want in zip(answers, expected := expected or answers, strict=True):
                    np.testing.assert_allclose(got, want, atol=1e-3)
                samples[name] += [(seconds, size)] if turn else []
        medians = {name: np.median(found, 0) for name, found in samples.items()}
        for name, (seconds, size) in medians.items():
            ratios = (f"{ratio:.2f}x" for ratio in medians[name] / medians["ONNX Runtime"])
            rows.append([" ".join([name, *options]), f"{seconds:.2f}", f"{size:.0f}", *ratios])
    print(f"{workers} workers of gunicorn (targets: ready in 0.5x the time, in 0.35x the memory)")
    print(table(["service", "ready, s", "PSS, MB", "time / ORT's", "PSS / ORT's"], rows, 4))


def calls_per_second(call: Callable[[], Any], callers: int) -> float:
    """Each of the callers sends its next request as soon as it has its answer."""

    def send() -> int:
        count = 0
        while time.perf_counter() < began + SECONDS:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(callers) as pool:
        began = time.perf_counter()
        counts = [pool.submit(send) for _ in range(callers)]
    return sum(count.result() for count in counts) / (time.perf_counter() - began)


def compare_batching(stem: Path, scratch: Path, threads: int, rounds: int) -> None:
    prepare(stem)
    rows = []
    for precision in ("float32", "int8"):
        mmrt.convert(stem.with_suffix(".onnx"), path := scratch / f"{precision}.mmrt", precision=precision)
        session = mmrt.Session(path, threads)
        one, full = ({name: np.ones((size, TOKENS), np.int64) for name in session.inputs} for size in (1, CALLERS))
        batched = mmrt.Batcher(direct := partial(session.run, None), CALLERS)
        ways = [(partial(direct, one), CALLERS), (partial(batched, one), CALLERS), (partial(direct, full), 1)]
        samples = [[calls_per_second(*way) for way in ways] for _ in range(rounds + 1)][1:]
        without, together, whole = np.median(samples, 0)
        gain, stats = statistics.median(second / first for first, second, _ in samples), batched.stats()
        rates = (f"{rate:.0f}" for rate in (without, together, whole * CALLERS))
        rows.append([precision, *rates, f"{gain:.2f}x", f"{stats['rows'] / stats['batches']:.1f}"])
    print(f"Texts a second from {CALLERS} callers, each with {TOKENS} tokens, on {threads} threads (target: 1.5x)")
    print(table(["precision", "direct", "with a Batcher", "ready-made batches", "gain", "mean batch"], rows, 5))
    time_lone_requests(one, direct(one))


def time_lone_requests(feeds: Any, answer: Any) -> None:
    """The function only returns its answer, as a run's own time varies by more than a Batcher adds."""

    def function(feeds: Any) -> Any:
        return answer

    async def awaited(call: Callable[[Any], Awaitable[Any]]) -> float:
        began = time.perf_counter()
        for _ in range(LONE_CALLS):
            await call(feeds)
        return time.perf_counter() - began

    batched, microseconds = mmrt.Batcher(function), 1e6 / LONE_CALLS
    bare, wrapped = (min(timeit.repeat(partial(way, feeds), number=LONE_CALLS)) for way in (function, batched))
    ways = partial(asyncio.to_thread, function), batched.acall
    in_thread, joined = np.median([[asyncio.run(awaited(way)) for way in ways] for _ in range(5)], 0) * microseconds
    print(f"\nIt adds {(wrapped - bare) * microseconds:.1f} us to a lone request (target: under 30)")
    print(f"A lone acall takes {joined:.0f} us, and asyncio.to_thread {in_thread:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ResNet50")
    parser.add_argument("--service", action="store_true")
    parser.add_argument("--batcher", action="store_true")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["litert"])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.service:
            return compare_services(args.folder, Path(scratch), args.workers, args.rounds)
        if args.batcher:
            return compare_batching(args.folder / SERVED["embedder"][0], Path(scratch), args.threads, args.rounds)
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
