"""Time mmrt's integer precisions beside its peers' float32, bfloat16 and int8, and measure what each costs in accuracy.

The cases are those of `benchmarks.runtimes`. A peer's int8 runs the model as ONNX Runtime's own tools quantise it.
"""

from __future__ import annotations

import argparse
import compileall
from pathlib import Path

import mmrt
from benchmarks.probe import QUANTISED, load_case, model_of
from benchmarks.runtimes import SUITES, compare, prepare
from mmrt.text import table

CASES = SUITES["onnx"][:7]
FLOAT_PEERS = ("onnxruntime+cache", "openvino+cache")
INT8_PEERS = ("onnxruntime+quantised", "openvino+quantised")
TARGETS = [  # each of mmrt's, and those of which it is held against the best
    ("mmrt+int16", FLOAT_PEERS),
    ("mmrt+int16", ("openvino+bf16",)),
    ("mmrt+int8", INT8_PEERS),
    ("mmrt+quantised", INT8_PEERS),
]


def quantise(stem: Path) -> None:
    """A convolutional model is calibrated on its case's input, and any other quantised dynamically.

    Its weights get 7 bits, without which ONNX Runtime's sums saturate on AVX2.
    """
    import onnx
    from onnxruntime import quantization

    model, path = onnx.load(f"{stem}.onnx"), f"{stem}{QUANTISED}.onnx"
    del model.graph.value_info[:]
    if sum(node.op_type == "Conv" for node in model.graph.node) <= 8:
        quantization.quantize_dynamic(model, path, ["MatMul", "Gemm"], per_channel=True, reduce_range=True)
        return
    requests = iter(load_case(str(stem))[0])
    samples = type("Samples", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(requests, None)})()
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, path, samples, per_channel=True, reduce_range=True, activation_type=unsigned)


def prepare_narrow(stem: Path, variants: list[str]) -> list[str]:
    """Write a model in every precision, and return the runtimes that there are for it."""
    prepare(stem, variants)
    is_onnx = stem.name.startswith("onnx-")
    for precision in ("int16", "int8"):
        mmrt.convert(f"{stem}{'.onnx' if is_onnx else '.pb'}", f"{stem}.{precision}.mmrt", precision=precision)
    runtimes = ["mmrt", "mmrt+int16", "mmrt+int8", *FLOAT_PEERS, "openvino+bf16"]
    if not is_onnx:
        return runtimes
    if not Path(f"{stem}{QUANTISED}.onnx").exists():
        quantise(stem)
    mmrt.convert(f"{stem}{QUANTISED}.onnx", f"{stem}{QUANTISED}.mmrt")
    return [*runtimes, "mmrt+quantised", *INT8_PEERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--without", nargs="+", default=[], metavar="RUNTIME", help="leave these out")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(Path(mmrt.__file__).parent, quiet=1)
    rows, prepared = [], dict[str, list[str]]()
    for case in args.cases:
        if (model := model_of(case)) not in prepared:
            variants = [each.partition("@")[2] for each in args.cases if each.startswith(f"{model}@")]
            prepared[model] = [
                name for name in prepare_narrow(args.folder / model, variants) if name not in args.without
            ]
        medians = compare(args.folder / case, prepared[model], args.threads, args.rounds)
        rows += [[case, name, *(f"{value:.3g}" for value in row)] for name, row in medians.items()]
        for own, peers in TARGETS:
            if own in medians and (theirs := [medians[name] for name in peers if name in medians]):
                ratios = [f"{mine / min(each):.2f}x" for mine, *each in zip(medians[own], *theirs, strict=True)]
                ratios[-1] = "" if peers is FLOAT_PEERS else ratios[-1]
                rows.append([case, f"{own} / {peers[0] if len(peers) == 1 else 'best peer'}", *ratios])
    print(table(["case", "runtime", "first answer ms", "latency ms", "private MiB", "error"], rows, 4))


if __name__ == "__main__":
    main()
