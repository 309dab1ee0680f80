"""Time loading and saving weights beside other libraries, taking turns. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import ztensor.numpy
from huggingface_hub import hf_hub_download

import mmrt
import mmrt.torch
from mmrt.text import table

Contenders = dict[str, Callable[[], Any]]  # ours first
Arrays = dict[str, np.ndarray]


def race(
    contenders: Contenders, rounds: int, before: Callable[[], None] = lambda: None, repeat: int = 1
) -> dict[str, float]:
    """Return each one's median milliseconds. Dropping its result is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, work in [*contenders.items()] * (rounds + 1):
        gc.collect()
        before()
        start = time.perf_counter()
        results = [work() for _ in range(repeat)]
        times[name].append((time.perf_counter() - start) * 1e3 / repeat)
        del results
    return {name: statistics.median(spent[1:]) for name, spent in times.items()}


def touch(arrays: dict[str, Any]) -> tuple[int, Any]:
    return sum(int(np.asarray(a).reshape(-1).view(np.uint8)[::4096].sum()) for a in arrays.values()), arrays


class Files:
    """The same tensors, saved by each library."""

    def __init__(self, folder: Path, name: str, arrays: Arrays, everyone: bool = True) -> None:
        self.one, self.arrays = list(arrays)[len(arrays) // 2], arrays
        self.paths = {kind: str(folder / f"{name}.{kind}") for kind in ("mmrt", "safetensors", "zt", "gguf", "pt")}
        mmrt.save(self.paths["mmrt"], arrays)
        if everyone:
            safetensors.numpy.save_file(arrays, self.paths["safetensors"])
            ztensor.numpy.save_file(arrays, self.paths["zt"])
            torch.save({key: torch.from_numpy(value) for key, value in arrays.items()}, self.paths["pt"])
            writer = gguf.GGUFWriter(self.paths["gguf"], "benchmark")
            for key, value in arrays.items():
                writer.add_tensor(key, value)
            for step in (
                writer.write_header_to_file,
                writer.write_kv_data_to_file,
                writer.write_tensors_to_file,
                writer.close,
            ):
                step()
        os.sync()

    def drop_cache(self) -> None:
        for path in self.paths.values():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def forget_passes(self) -> None:
        """A chmod moves the file's time of change, so mmrt checks it again."""
        os.chmod(self.paths["mmrt"], 0o644)

    def get_one(self) -> Contenders:
        return {
            "mmrt": lambda: mmrt.open(self.paths["mmrt"])[self.one].numpy(),
            "safetensors": lambda: safetensors.safe_open(self.paths["safetensors"], "np").get_tensor(self.one),
            "safetensors torch": lambda: safetensors.safe_open(self.paths["safetensors"], "pt").get_tensor(self.one),
            "ztensor": lambda: np.from_dlpack(ztensor.open(self.paths["zt"])[self.one]),
        }

    def load_all(self, ours: str = "mmrt") -> Contenders:
        return {
            "mmrt": lambda: mmrt.load(self.paths[ours]),
            "safetensors torch": lambda: safetensors.torch.load_file(self.paths["safetensors"]),
            "ztensor": lambda: ztensor.numpy.load_file(self.paths["zt"]),
            "ztensor on safetensors": lambda: ztensor.numpy.load_file(self.paths["safetensors"]),
        }

    def slow_loaders(self) -> Contenders:
        return {
            "safetensors": lambda: safetensors.numpy.load_file(self.paths["safetensors"]),
            "gguf": lambda: {tensor.name: tensor.data for tensor in gguf.GGUFReader(self.paths["gguf"]).tensors},
            "torch.load": lambda: torch.load(self.paths["pt"], mmap=True, weights_only=True),
        }

    def save(self) -> Contenders:
        return {
            "mmrt": lambda: mmrt.save(self.paths["mmrt"] + ".new", self.arrays, fsync=False),
            "safetensors": lambda: safetensors.numpy.save_file(self.arrays, self.paths["safetensors"] + ".new"),
        }

    def forget_saved(self) -> None:
        for path in self.paths.values():
            Path(path + ".new").unlink(missing_ok=True)


def small_tensors(count: int) -> Arrays:
    return dict(zip((f"layers.{n}.weight" for n in range(count)), np.ones((count, 4, 4), np.float32), strict=True))


def assignments(rounds: int) -> Iterator[tuple[str, dict[str, float]]]:
    for label, size, repeat in (("64 B", 16, 10_000), ("64 MiB", 16 << 20, 3)):
        value = np.ones(size, np.float32)
        variable, source, target = mmrt.Variable(value), torch.from_numpy(value), torch.zeros(size)
        contenders = {
            "mmrt": lambda v=variable, x=value: v.assign(x),
            "torch copy_": lambda t=target, x=source: t.copy_(x),
        }
        yield f"assign {label}", race(contenders, rounds, repeat=repeat)
        spare = [np.empty(size, np.float32) for _ in range(10 * (rounds + 1))]  # kept, so that none is freed
        donate = {"mmrt": lambda v=mmrt.Variable(value[:1]), xs=iter(spare): v.assign(next(xs), False, donate=True)}  # noqa: B008
        yield f"assign {label}, donated", race(donate, rounds, repeat=10)


def measure(folder: Path, rounds: int) -> Iterator[tuple[str, dict[str, float]]]:
    gpt2 = safetensors.numpy.load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    for label, arrays, repeat in (("GPT-2", gpt2, 10), ("50,000", small_tensors(50_000), 1)):
        files = Files(folder, label, arrays)
        yield f"{label}: open and get one", race(files.get_one(), rounds, repeat=10)
        for work, contenders in (("open and get one", files.get_one()), ("load all", files.load_all())):
            yield f"{label}: {work}, unchecked", race({"mmrt": contenders["mmrt"]}, rounds, files.forget_passes)
        slow = race(files.slow_loaders(), 1)
        yield f"{label}: load all", race(files.load_all(), rounds, repeat=repeat) | slow
        yield f"{label}: load the safetensors file", race(files.load_all("safetensors"), rounds, repeat=repeat)
        into_torch = {"mmrt": lambda f=files: mmrt.torch.load(f.paths["mmrt"])}
        into_torch["safetensors torch"] = files.load_all()["safetensors torch"]
        yield f"{label}: load into torch", race(into_torch, rounds, repeat=repeat)
        if arrays is gpt2:
            touching = {name: lambda load=load: touch(load()) for name, load in files.load_all().items()}
            yield f"{label}: load and touch every page", race(touching, rounds)
            yield f"{label}: the same, cache dropped", race(touching, rounds, files.drop_cache)
        yield f"{label}: save, no fsync", race(files.save(), rounds, files.forget_saved)
        files.forget_saved()
    for count in (160, 1_000_000):
        alone = {"mmrt": Files(folder, "flat", small_tensors(count), everyone=False).get_one()["mmrt"]}
        yield f"{count:,} small: open and get one", race(alone, rounds, repeat=10)
    yield from assignments(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/weights"), help="needs 4 GB")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for work, times in measure(args.folder, args.rounds):
        ours, *peers = times.items()
        best = min(peers, key=lambda peer: peer[1], default=None)
        rows.append(
            [work, f"{ours[1]:.3g}", *((best[0], f"{best[1]:.3g}", f"{best[1] / ours[1]:.1f}x") if best else [""] * 3)]
        )
        print(work, {name: round(spent, 4) for name, spent in times.items()})
    print(f"\n{table(['work', 'mmrt ms', 'best peer', 'its ms', 'mmrt is faster by'], rows, 4)}")


if __name__ == "__main__":
    main()
