"""The `mmrt` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import mmrt
from mmrt.cli import converting, inspection, running, sharing
from mmrt.converter import DEFAULT_MIN_BYTES, PRECISIONS
from mmrt.errors import Error
from mmrt.text import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See `{self.prog} --help`.\n")


def _verify(args: argparse.Namespace) -> int:
    status = 0
    for path in args.models:
        try:
            inspection.verify(path)
        except Error as error:
            status = _complain(error)
    return status


def _complain(error: Error) -> int:
    """Print a mistake, and return the exit status."""
    print(f"{type(error).__name__}: {printable(error)}", file=sys.stderr)
    return 1


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mmrt", description="Convert, inspect, check, run and time memory-mapped models.")
    parser.add_argument("--version", action="version", version=f"mmrt {mmrt.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, act: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(act=act)
        return added

    sub = command(
        "convert", converting.convert, "write a graph or weights as a .mmrt, or as a .safetensors, .npz or .pb"
    )
    sub.add_argument("source")
    sub.add_argument("destination")
    sub.add_argument(
        "--min-bytes", type=_positive, default=DEFAULT_MIN_BYTES, metavar="N",
        help="map constants of N bytes or more (default: %(default)s)",
    )  # fmt: skip
    sub.add_argument(
        "--outputs",
        action="append",
        metavar="A,B",
        help="keep only what these tensors, or these keys of a signature, need",
    )
    sub.add_argument(
        "--precision", choices=PRECISIONS, default="float32",
        help="of a graph's weights and products: int16 is about twice as fast, and int8 faster still but coarse",
    )  # fmt: skip
    sub.add_argument(
        "-i", "--feed", "--input", action="append", default=[], metavar="[NAME=]FILE.npy",
        help="a sample of each input, on which to report each output's distance from float32",
    )  # fmt: skip
    sub.add_argument("--strict", action="store_true", help="refuse a model whose outputs need an op that mmrt lacks")
    sub.add_argument("--no-layouts", action="store_true", help="store no repacked weights: half the size, but slower")

    sub = command("inspect", inspection.inspect, "list a model's inputs, outputs, tensors and ops")
    sub.add_argument("model")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--all", action="store_true", help="list every tensor and step")

    sub = command("verify", _verify, "check every byte of a package against its checksums")
    sub.add_argument("models", nargs="+", metavar="model")

    sub = command("memory", sharing.memory, "show how much of a model is cached, and which processes map it")
    sub.add_argument("model", nargs="?", help="without one, list this host's copies")
    sub.add_argument("--json", action="store_true", help="print JSON")

    run = command("run", running.run, "run a model on .npy files")
    run.add_argument(
        "-o", "--out", metavar="PATH", help="a .npy file for one result, a .npz, or a folder (default: only print)"
    )
    bench = command("bench", running.bench, "time a model, on seeded random inputs where none are given")
    bench.add_argument(
        "--shape", action="append", default=[], metavar="[NAME=]1,224,224,3",
        help="of a random input; or NAME=N for a size that an ONNX model names",
    )  # fmt: skip
    bench.add_argument("--seconds", type=float, default=1.0, help="how long to measure (default: %(default)s)")
    bench.add_argument("--profile", action="store_true", help="also print the time of each step")
    bench.add_argument("--json", action="store_true", help="print JSON")
    for sub in (run, bench):
        sub.add_argument("model")
        sub.add_argument(
            "-i", "--feed", "--input", action="append", default=[], metavar="[NAME=]FILE.npy",
            help="the value of a tensor, or of a signature's input; NAME may be left out if the model has one input",
        )  # fmt: skip
        wanted = sub.add_mutually_exclusive_group()
        wanted.add_argument("--signature", metavar="NAME", help="of a SavedModel (default: serving_default)")
        wanted.add_argument("--fetch", action="append", metavar="A,B", help="default: the model's outputs")
        sub.add_argument("--threads", type=_positive, metavar="N")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.act(args) or 0
        sys.stdout.flush()
    except Error as error:
        return _complain(error)
    except MemoryError as error:
        print(f"ResourceExhaustedError: the job is too large for this machine's memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as when piped to `head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return int(status)
