"""`mmrt convert`, and what its precision costs on sample inputs."""

from __future__ import annotations

import argparse

import numpy as np

import mmrt
from mmrt.cli.running import results_of
from mmrt.cli.target import tensor_names
from mmrt.dtypes import Array
from mmrt.text import table


def convert(args: argparse.Namespace) -> None:
    outputs = args.outputs and tensor_names(args.outputs, args.source)
    exact = _results(args, args.source) if args.feed else {}  # first, so that a bad sample writes nothing
    report = mmrt.convert(
        args.source,
        args.destination,
        min_bytes=args.min_bytes,
        outputs=outputs,
        layouts=not args.no_layouts,
        strict=args.strict,
        progress=True,
        precision=args.precision,
    )
    print(report)
    if exact:
        results = _results(args, args.destination)
        rows = [[name, *_distances(results.get(name), want)] for name, want in exact.items()]
        print(f"\n{table(['output', 'distance from float32', 'largest difference'], rows, 2)}")


def _results(args: argparse.Namespace, model: str) -> dict[str, Array]:
    return results_of(argparse.Namespace(model=model, feed=args.feed, fetch=args.outputs, signature=None, threads=None))


def _distances(got: Array | None, want: Array) -> tuple[str, str]:
    """Return the norm of the difference over that of `want`, and its largest element. Labels are counted instead."""
    if got is None or got.shape != want.shape:
        return "absent" if got is None else f"shape {list(got.shape)}, not {list(want.shape)}", ""
    if want.dtype.kind in "biuOSU":
        return f"{np.count_nonzero(got != want)} of {want.size} differ", ""
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    with np.errstate(all="ignore"):
        agrees = (got == want) | (np.isnan(got) & np.isnan(want))
        difference = np.abs(np.where(agrees, 0, got - want))
        distance = np.linalg.norm(difference) / np.linalg.norm(want[np.isfinite(want)]) if difference.any() else 0
    return f"{distance:.1e}", f"{difference.max(initial=0):.1e}"
