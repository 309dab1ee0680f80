"""Collector: the figures of Sessions, Batchers and Lives, for prometheus_client."""

from __future__ import annotations

import json
import os
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmrt._core import Lock
from mmrt.errors import InvalidArgumentError, from_os_error
from mmrt.extras import library
from mmrt.runtime.session import Session
from mmrt.serving.batcher import Batcher
from mmrt.serving.live import Live
from mmrt.serving.watcher import Watch

_INTERVAL = 1.0  # seconds between a worker's writes of its figures
_STALE = 15.0  # seconds without one, after which the worker is taken to have ended
_SUFFIX = ".mmrt-stats"

_collectors: weakref.WeakSet[Collector] = weakref.WeakSet()


class _Metric(NamedTuple):
    name: str
    kind: str
    keys: tuple[str, ...]  # in `stats()`: its value, or a histogram's count, sum and buckets
    help: str


_OF_MODELS = (
    _Metric("runs", "counter", ("runs",), "Runs of the model, with those that failed"),
    _Metric("run_errors", "counter", ("errors",), "Runs that raised"),
    _Metric("run_seconds", "histogram", ("runs", "seconds", "latency"), "How long runs took"),
    _Metric("shared_bytes", "gauge", ("shared_bytes",), "Mapped files, of which all workers share one copy"),
    _Metric("private_bytes", "gauge", ("private_bytes",), "Arenas, programs and copies that this worker alone holds"),
    _Metric("live_version", "gauge", ("version",), "The live version's folder, or else its number in this worker"),
    _Metric("swaps", "counter", ("swaps",), "Versions that replaced another"),
    _Metric("failed_swaps", "counter", ("failed_swaps",), "Versions that were refused"),
    _Metric("swap_failing", "gauge", ("failing",), "1 while the newest version is not the one that is served"),
)
_OF_BATCHERS = (
    _Metric("batcher_requests", "counter", ("requests",), "Calls of the Batcher"),
    _Metric("batcher_errors", "counter", ("errors",), "Calls that raised, with those that were rejected"),
    _Metric("batcher_rejected", "counter", ("rejected",), "Calls that met a full queue"),
    _Metric("batcher_waiting", "gauge", ("waiting",), "Calls in the queue"),
    _Metric("batch_size", "histogram", ("batches", "rows", "batch_sizes"), "Rows in each run"),
    _Metric("batcher_wait_seconds", "histogram", ("waits", "wait_seconds", "wait_latency"), "Time in the queue"),
)


class Collector:
    """Reports each Session, Batcher and Live in `served`, by its key. It reads that dict anew at each scrape.

    With a `folder`, which defaults to PROMETHEUS_MULTIPROC_DIR, each worker of a server writes its figures there once
    a second, and any of them reports those of all, under the label `worker`.
    """

    def __init__(
        self, served: Mapping[str, Session | Batcher[Any] | Live[Any]], folder: str | os.PathLike[str] | None = None
    ) -> None:
        self._families = library("prometheus_client.core", "metrics", "mmrt.Collector")
        kinds = Session, Batcher, Live
        if not isinstance(served, Mapping) or not all(isinstance(each, kinds) for each in served.values()):
            raise InvalidArgumentError("a Collector takes a dict from names to Sessions, Batchers and Lives")
        self._served, folder = served, folder or os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        self._folder = Path(folder).absolute() if folder else None
        if self._folder is not None:
            self._start_writing()
            try:
                self._write()
            except OSError as error:
                raise from_os_error(error, f"write metrics in {self._folder}") from None
            _collectors.add(self)

    def describe(self) -> Iterator[Any]:
        """Tell a registry the names, so that it refuses a second Collector."""
        return self._report({})

    def collect(self) -> Iterator[Any]:
        if self._folder is None:
            return self._report({"": self._own()})
        with suppress(OSError):  # the watcher logs it
            self._write()  # and read it back, so that no later scrape of another worker finds smaller counts
        return self._report(self._of_all_workers(self._folder))

    def _own(self) -> dict[str, dict[str, Any]]:
        return {str(name): each.stats() for name, each in list(self._served.items())}

    def _start_writing(self) -> None:
        self._lock, self._file_name = Lock(), f"{os.getpid()}-{uuid.uuid4().hex}{_SUFFIX}"
        self._watch = Watch(self._write, None, _INTERVAL, at_once=False)

    def _write(self) -> None:
        assert self._folder is not None
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            (spare := self._folder / f"{self._file_name}.tmp").write_text(json.dumps(self._own()))
            spare.replace(self._folder / self._file_name)

    def _of_all_workers(self, folder: Path) -> dict[str, dict[str, dict[str, Any]]]:
        workers: dict[str, dict[str, dict[str, Any]]] = {}
        for path in sorted(folder.glob(f"*{_SUFFIX}")):
            with suppress(OSError, ValueError):  # another worker has removed it
                if time.time() - path.stat().st_mtime > _STALE:
                    path.unlink()
                else:
                    workers.setdefault(path.name.partition("-")[0], {}).update(json.loads(path.read_text()))
        return workers

    def _report(self, workers: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Iterator[Any]:
        labels = ["name"] if self._folder is None else ["name", "worker"]
        found = [([name, worker], stats) for worker, served in workers.items() for name, stats in served.items()]
        for metrics, marker in ((_OF_MODELS, "runs"), (_OF_BATCHERS, "batches")):
            for name, kind, keys, text in metrics:
                family = getattr(self._families, f"{kind.title()}MetricFamily")(f"mmrt_{name}", text, labels=labels)
                for values, stats in found:
                    if marker in stats and stats.get(keys[0]) is not None:
                        family.add_metric(values[: len(labels)], *_sample(*(stats[key] for key in keys)))
                yield family
        info = self._families.InfoMetricFamily("mmrt_live", "The content that is live", labels=labels)
        for values, stats in found:
            if stats.get("content_id"):
                info.add_metric(values[: len(labels)], {"content_id": stats["content_id"]})
        yield info


def _sample(value: float, total: float = 0, buckets: Mapping[Any, int] | None = None) -> tuple[Any, ...]:
    """Return what a family's `add_metric` takes after the labels."""
    if buckets is None:
        return (value,)
    return [*((str(float(bound)), count) for bound, count in buckets.items()), ("+Inf", value)], total


def _after_fork() -> None:
    for collector in list(_collectors):
        collector._start_writing()


os.register_at_fork(after_in_child=_after_fork)
