"""Profile whole public models, and rank the ops that ran in NumPy by the share of each model's time that they took."""

from __future__ import annotations

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path

import mmrt
from benchmarks.corpus import Case, cases_in, converted
from mmrt.text import table

RUNS = 20


def numpy_shares(case: Case, threads: int) -> tuple[float, Counter[str]]:
    """Return the seconds that a run takes, and the share of that for each op that ran in NumPy."""
    with converted(case) as path, mmrt.Session(path, threads) as session:
        if case.signature:
            call = session.signatures[case.signature].make_callable(tuple(case.feeds))
        else:
            call = session.make_callable(list(case.answers), case.feeds)
        call(*case.feeds.values())
        steps = [step for _ in range(RUNS) for step in call.profile(*case.feeds.values())]
    total, shares = sum(seconds for _, seconds, _, _ in steps), Counter[str]()
    for label, seconds, _, native in steps:
        if not native:
            op = re.search(r"\(([\w.]+)\)", label)  # a reason may follow it
            shares[op[1] if op else label] += seconds / total
    return total / RUNS, shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("../shared/corpus/graphs")])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--least-ms", type=float, default=0.05, help="leave out models that take less")
    args = parser.parse_args()
    by_op: dict[str, dict[str, float]] = defaultdict(dict)
    for case in (case for folder in args.folders for case in cases_in(folder)):
        seconds, shares = numpy_shares(case, args.threads)
        for op, share in shares.items() if seconds * 1e3 >= args.least_ms else ():
            by_op[op][f"{case.name} ({seconds * 1e3:.2g} ms)"] = share
    ranked = sorted(by_op.items(), key=lambda item: -sum(item[1].values()))[:25]
    rows = [
        [
            op,
            max(shares, key=shares.__getitem__),
            f"{max(shares.values()):.0%}",
            len(shares),
            f"{sum(shares.values()):.2f}",
        ]
        for op, shares in ranked
    ]
    print(table(["op", "worst model", "share there", "models", "sum of shares"], rows, 3))


if __name__ == "__main__":
    main()
