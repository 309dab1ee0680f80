"""`mmrt run` and `mmrt bench`."""

from __future__ import annotations

import argparse
import json
import os
import re
import time
import zipfile
from typing import IO, Any, cast

import numpy as np

from mmrt.cli.random_feeds import random_feeds
from mmrt.cli.target import Target
from mmrt.dtypes import Array
from mmrt.errors import DataLossError, InvalidArgumentError
from mmrt.executor._executor import Callable
from mmrt.memory import process_memory
from mmrt.runtime.composites import in_parts
from mmrt.runtime.session import Session
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.filesystem import os_errors
from mmrt.text import printable, size_of, table


def _read_array(path: str) -> Array:
    with os_errors(f"read {path}"), open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise DataLossError(f"{path} is not a whole .npy file of numbers or text: {error}") from None


def _feeds(args: argparse.Namespace, target: Target) -> dict[str, Array]:
    return {name: _read_array(path) for name, path in target.named(args.feed).items()}


def _file_names(fetches: list[str]) -> list[str]:
    stems = [re.sub(r"[^\w-]", "_", name.removesuffix(":0"), flags=re.ASCII)[-200:] for name in fetches]
    clash = len({stem.lower() for stem in stems}) < len(stems)
    return [f"{number}_{stem}.npy" if clash else f"{stem}.npy" for number, stem in enumerate(stems)]


def _save(results: dict[str, Array], out: str) -> list[str]:
    """Write one result to a .npy, or any number to a .npz or a folder. Return where each went."""
    names = _file_names(list(results))
    arrays = [array.astype(bytes) if array.dtype.hasobject else array for array in results.values()]
    if out.endswith(".npz"):
        with AtomicFile(out) as file, zipfile.ZipFile(cast(IO[bytes], file), "w") as archive:
            for name, array in zip(names, arrays, strict=True):
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        return [f"{out}: {name.removesuffix('.npy')}" for name in names]
    if not out.endswith(".npy"):
        with os_errors(f"create {out}"):
            os.makedirs(out, exist_ok=True)
    elif len(results) != 1:
        raise InvalidArgumentError(f"{out} can hold one result, but there are {list(results)}. Give a .npz or --fetch.")
    paths = [out] if out.endswith(".npy") else [os.path.join(out, name) for name in names]
    for path, array in zip(paths, arrays, strict=True):
        with AtomicFile(path) as file:
            np.lib.format.write_array(file, array)
    return paths


def _arrays(name: str, result: Any) -> list[tuple[str, Array]]:
    """The items of a sequence are numbered after its name."""
    if isinstance(result, list):
        return [pair for position, item in enumerate(result) for pair in _arrays(f"{name}.{position}", item)]
    return [] if result is None else [(name, np.asarray(result))]


def results_of(args: argparse.Namespace) -> dict[str, Array]:
    """Run a model once, as the arguments of `mmrt run` say."""
    with Session(args.model, args.threads) as session:
        feeds = _feeds(args, target := Target(session, args))
        try:
            returned = target.make_callable(feeds)(*feeds.values())
        except InvalidArgumentError as error:
            if feeds or not target.inputs:
                raise
            raise InvalidArgumentError(f"{str(error).rstrip('.')}. Give each input with -i NAME=FILE.npy.") from None
    return dict(pair for name, result in in_parts(returned).items() for pair in _arrays(name, result))


def run(args: argparse.Namespace) -> None:
    results = results_of(args)
    if args.out is None:
        endings = [f"\n{np.array2string(array, threshold=100)}" for array in results.values()]
    else:
        endings = [f"  {printable(place)}" for place in _save(results, args.out)]
    for (name, array), ending in zip(results.items(), endings, strict=True):
        print(f"{printable(name)}  {array.dtype}{list(array.shape)}{ending}")


def _profile(call: Callable, values: list[Array], runs: int) -> list[dict[str, Any]]:
    return [
        {
            "step": same[0][0],
            "ms": float(np.median([one[1] for one in same])) * 1e3,
            "flops": same[0][2],
            "native": same[0][3],
        }
        for same in zip(*(call.profile(*values) for _ in range(runs)), strict=False)
    ]


def bench(args: argparse.Namespace) -> None:
    before, began = process_memory(), time.perf_counter()
    with Session(args.model, args.threads) as session:
        opened = time.perf_counter() - began
        target = Target(session, args)
        feeds = random_feeds(target, _feeds(args, target), target.named(args.shape))
        values, began = list(feeds.values()), time.perf_counter()
        call = target.make_callable(feeds)
        call(*values)
        ready, times = time.perf_counter(), list[float]()
        while len(times) < 3 or (time.perf_counter() - ready < args.seconds and len(times) < 20_000):
            start = time.perf_counter()
            call(*values)
            times.append(time.perf_counter() - start)
        after = process_memory(session.mapped_path)
        figures: dict[str, Any] = {
            "inputs": {name: value.shape for name, value in feeds.items()},
            "threads": session.threads,
            "instruction_set": session.instruction_set,
            "first_answer_ms": (opened + ready - began) * 1e3,
            "median_ms": float(np.median(times)) * 1e3,
            "p99_ms": float(np.quantile(times, 0.99)) * 1e3,
            "runs": len(times),
            "private_bytes": after.private - before.private,
            "shared_bytes": after.file_resident,
        }
        if args.profile:
            figures["steps"] = _profile(call, values, min(len(times), 50))
    print(json.dumps(figures, indent=2) if args.json else _report(figures))


def _report(figures: dict[str, Any]) -> str:
    rows: list[list[Any]] = [
        *([f"input {name}", list(shape)] for name, shape in figures["inputs"].items()),
        ["threads", f"{figures['threads']}, {figures['instruction_set']}"],
        ["first answer", f"{figures['first_answer_ms']:.3g} ms, from opening the file"],
        [
            "latency",
            f"{figures['median_ms']:.4g} ms median, {figures['p99_ms']:.4g} ms p99, over {figures['runs']} runs",
        ],
        ["memory", f"{size_of(figures['private_bytes'])} private, {size_of(figures['shared_bytes'])} shared"],
    ]
    report = table([str(cell) for cell in rows[0]], rows[1:])
    if steps := figures.get("steps"):
        total = sum(step["ms"] for step in steps)
        rows = [
            [
                step["step"][:80]
                if step["native"]
                else printable(f"NumPy: {step['step']}"),  # which ends with any reason
                f"{step['ms']:.4f}",
                f"{step['ms'] / total:.1%}",
                f"{step['flops'] / step['ms'] / 1e6:.0f}" if step["flops"] and step["ms"] else "",
            ]
            for step in steps
        ]
        report += "\n\n" + table(["step", "ms", "share", "GFLOP/s"], rows, 3)
    return report
