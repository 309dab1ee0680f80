"""Time whole public models in mmrt, converted, and in TensorFlow's Session, in rounds that take turns.

A case is a folder with case.json, case.npz, and graph.pb or saved_model/. TensorFlow keeps its default optimiser, and
is given the better of `run` and `make_callable`.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import mmrt
from benchmarks.answers import error_of
from mmrt.text import table

GROUPS = ("model", "dynamic_model", "saved_model")
TOLERANCE = 2e-4
PAUSE = 0.05  # seconds in which the threads of the runtime that ran last stop spinning
ROUND = 0.1  # seconds for which each runtime runs in a round

Run = Callable[[], list[Any]]


class Case:
    def __init__(self, folder: Path) -> None:
        described = json.loads((folder / "case.json").read_text())
        self.name, self.signature = folder.name, described.get("signature")
        self.source = folder / ("saved_model" if self.signature else "graph.pb")
        with np.load(folder / "case.npz") as arrays:
            self.feeds = {name: arrays[key] for name, key in described["feeds"].items()}
            self.answers = {name: arrays[key] for name, key in described["fetches"].items()}

    def check(self, runtime: str, run: Run) -> None:
        for (name, want), got in zip(self.answers.items(), run(), strict=True):
            if (error := error_of(got, want)) > TOLERANCE:
                raise ValueError(f"{runtime} is off by {error:.3g} of the largest value of {name}")


def cases_in(folder: Path, match: str = "") -> list[Case]:
    described = [path for path in sorted(folder.glob("*/case.json")) if match in path.parent.name]
    return [Case(path.parent) for path in described if json.loads(path.read_text())["group"] in GROUPS]


@contextmanager
def converted(case: Case) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        mmrt.convert(case.source, path := Path(scratch, "case.mmrt"))
        yield path


@contextmanager
def in_mmrt(case: Case, threads: int) -> Iterator[Run]:
    fetches, feeds = list(case.answers), case.feeds
    with converted(case) as path, mmrt.Session(path, threads) as session:

        def call_signature() -> list[Any]:
            named = session.signatures[case.signature](**feeds)
            return [named[name] for name in fetches]

        yield call_signature if case.signature else lambda: session.run(fetches, feeds)


@contextmanager
def in_tensorflow(case: Case, threads: int) -> Iterator[dict[str, Run]]:
    from tensorflow.compat import v1

    fetches, feeds = list(case.answers), case.feeds
    limits = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=threads)
    with v1.Session(graph=v1.Graph(), config=limits) as session:
        if case.signature:
            signature = v1.saved_model.load(session, ["serve"], str(case.source)).signature_def[case.signature]
            fetches = [signature.outputs[key].name for key in fetches]
            feeds = {signature.inputs[key].name: value for key, value in feeds.items()}
        else:
            v1.import_graph_def(v1.GraphDef.FromString(case.source.read_bytes()), name="")
        prepared, values = session.make_callable(fetches, list(feeds)), list(feeds.values())
        yield {"Session.run": lambda: session.run(fetches, feeds), "make_callable": lambda: prepared(*values)}


def one_round(run: Run) -> float:
    time.sleep(PAUSE)
    run()  # wakes its threads
    clock = [time.perf_counter()]
    while len(clock) < 4 or clock[-1] - clock[0] < ROUND:
        run()
        clock.append(time.perf_counter())
    return float(np.median(np.diff(clock)))


def measure(case: Case, threads: int, rounds: int) -> tuple[float, float]:
    """Return the seconds that a run takes in mmrt, and in TensorFlow."""
    with in_mmrt(case, threads) as ours, in_tensorflow(case, threads) as theirs:
        runs = {"mmrt": ours, **theirs}
        for runtime, run in runs.items():
            case.check(runtime, run)
        samples = [[one_round(run) for run in runs.values()] for _ in range(rounds)]
        case.check("mmrt", ours)
    own, *others = map(statistics.median, zip(*samples, strict=True))
    return own, min(others)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/corpus/graphs"))
    parser.add_argument("--match", default="", help="only the cases with this text in their name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not (cases := cases_in(args.folder, args.match)):
        parser.error(f"{args.folder} has no such case")
    rows, ratios, failures = [], [], []
    for case in cases:
        try:
            ours, theirs = measure(case, args.threads, args.rounds)
        except Exception as error:
            failures.append(f"{case.name} failed: {error!s:.300}")
        else:
            ratios.append(ours / theirs)
            rows.append([case.name, f"{ours * 1e3:.4g}", f"{theirs * 1e3:.4g}", f"{ratios[-1]:.3f}x"])
    if ratios:
        rows.append([f"geometric mean of {len(ratios)}", "", "", f"{statistics.geometric_mean(ratios):.3f}x"])
    print(table(["case", "mmrt ms", "TensorFlow ms", "mmrt / TensorFlow"], rows, 3), *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
