"""The memory of several torch workers on a checkpoint as it is published, whose tensors are misaligned."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from mmrt.memory import areas_of, process_memory
from mmrt.text import table

LOADERS = ("mmrt", "transformers")


def serve(loader: str, folder: str, dtype: str) -> None:
    """Load the model, answer once, report, and stay until the parent has measured."""
    import torch
    from transformers import AutoConfig, AutoModel

    import mmrt.torch

    with mmrt.torch.empty_parameters():  # in both, so that the model's code is imported before the clock starts
        AutoModel.from_config(AutoConfig.from_pretrained(folder))
    before, began = process_memory().private, time.perf_counter()
    if loader == "mmrt":
        model = mmrt.torch.from_pretrained(AutoModel, folder, dtype=dtype)
    else:
        model = AutoModel.from_pretrained(folder, dtype=dtype)
    seconds = time.perf_counter() - began
    with torch.no_grad():
        answer = model(torch.arange(16)[None]).last_hidden_state.abs().mean().item()
        for parameter in model.parameters():  # as a long day's requests would
            parameter.sum()
    print(answer, seconds, process_memory().private - before, flush=True)
    sys.stdin.read()


def measure(loader: str, folder: str, dtype: str, workers: int, home: str) -> tuple[list[float], list[str]]:
    """Return the workers' answers, and a row of the table."""
    command = [sys.executable, "-m", "benchmarks.published", folder, "--dtype", dtype, "--serve", loader]
    environment = os.environ | {"MMRT_STAGE": home}
    with ExitStack() as stack:
        started = [
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            )
            for _ in range(workers)
        ]
        reports = [list(map(float, worker.stdout.readline().split())) for worker in started if worker.stdout]
        areas = [area for worker in started for area in areas_of(worker.pid)]
    answers, seconds, private = zip(*reports, strict=True)
    source = os.path.realpath(os.path.join(folder, "model.safetensors"))
    weights = sum(area.proportional for area in areas if area.path == source or area.path.startswith(home))
    return list(answers), [f"{weights / 1e6:.0f}", f"{max(private) / 1e6:.0f}", f"{max(seconds):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--dtype", default="auto", help="of the model; by default, that of the file")
    parser.add_argument("--serve", choices=LOADERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.model, args.dtype)
    from huggingface_hub import hf_hub_download

    _, weights = (hf_hub_download(args.model, name) for name in ("config.json", "model.safetensors"))
    rows, answers = [], []
    with tempfile.TemporaryDirectory() as home:
        for label, loader in (("mmrt, first on this host", "mmrt"), ("mmrt, later", "mmrt"), ("transformers",) * 2):
            given, row = measure(loader, os.path.dirname(weights), args.dtype, args.workers, os.path.realpath(home))
            answers += given
            rows.append([label, *row])
    if max(answers) - min(answers) > 1e-5 * max(answers):
        raise SystemExit(f"the workers disagree: {answers}")
    print(f"{args.workers} workers on {args.model}, whose file is {os.path.getsize(weights) / 1e6:.0f} MB")
    print(table(["loader", "mapped weights, MB in all", "private, MB each", "load, s"], rows, 3))


if __name__ == "__main__":
    main()
