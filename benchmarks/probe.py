"""Measure one runtime on one model, in a process that has imported nothing of that runtime.

python -m benchmarks.probe RUNTIME STEM THREADS [--serve]
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

Predict = Callable[[np.ndarray], Any]
FEED, FETCH = "x:0", "Identity:0"


def model_of(stem: str) -> str:
    """A case such as minilm@1x256 has its own input and answer, but shares its model."""
    return stem.rsplit("@", 1)[0] if "@" in Path(stem).name else stem


def start_mmrt(stem: str, threads: int, shape: tuple[int, ...]) -> Predict:
    from mmrt import Session

    return Session(model_of(stem) + ".mmrt", threads).make_callable(FETCH, [FEED])


def start_litert(stem: str, threads: int, shape: tuple[int, ...]) -> Predict:
    from ai_edge_litert import interpreter

    engine = interpreter.Interpreter(stem + ".tflite", num_threads=threads)
    engine.allocate_tensors()
    (source,), (result,) = engine.get_input_details(), engine.get_output_details()

    def predict(x: np.ndarray) -> Any:
        engine.set_tensor(source["index"], x)
        engine.invoke()
        return engine.get_tensor(result["index"])

    return predict


def start_onnxruntime(stem: str, threads: int, shape: tuple[int, ...]) -> Predict:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    engine = ort.InferenceSession(model_of(stem) + ".onnx", settings)
    return lambda x: engine.run([FETCH], {FEED: x})[0]


def start_openvino(stem: str, threads: int, shape: tuple[int, ...]) -> Predict:
    from openvino import Core

    core = Core()
    graph = core.read_model(model_of(stem) + ".pb")
    graph.reshape(shape)
    compiled = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda x: request.infer([x])[0]


def start_tensorflow(stem: str, threads: int, shape: tuple[int, ...]) -> Predict:
    from tensorflow.compat import v1

    limits = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=threads)
    session = v1.Session(graph=v1.Graph(), config=limits)
    with session.graph.as_default():
        v1.import_graph_def(v1.GraphDef.FromString(Path(model_of(stem) + ".pb").read_bytes()), name="")
    return session.make_callable(FETCH, [FEED])  # type: ignore[no-any-return]


RUNTIMES = {name.removeprefix("start_"): start for name, start in dict(globals()).items() if name.startswith("start_")}


def anonymous_mib() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[field].split()[0]) for field in ("RssAnon", "RssShmem")) / 1024


def check(runtime: str, stem: str, answer: Any) -> None:
    expected = np.load(stem + ".y.npy")
    if not np.abs(answer - expected).max() <= 1e-3 * np.abs(expected).max():
        raise SystemExit(f"{runtime} does not give TensorFlow's answer")


def measure(runtime: str, stem: str, threads: int) -> dict[str, float]:
    x = np.load(stem + ".x.npy")
    baseline, clock = anonymous_mib(), [perf_counter()]
    predict = RUNTIMES[runtime](stem, threads, x.shape)
    while len(clock) < 12 or (clock[-1] - clock[1] < 1 and len(clock) < 5000):
        answer = predict(x)
        clock.append(perf_counter())
    grown = anonymous_mib() - baseline
    check(runtime, stem, answer)
    first, *later = np.diff(clock) * 1e3
    return {"first answer ms": first, "latency ms": float(np.median(later)), "private MiB": grown}


def serve(runtime: str, stem: str, threads: int) -> None:
    """Answer some requests, say so, and stay until standard input closes."""
    x = np.load(stem + ".x.npy")
    predict = RUNTIMES[runtime](stem, threads, x.shape)
    for _ in range(10):
        check(runtime, stem, predict(x))
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    arguments = sys.argv[1], sys.argv[2], int(sys.argv[3])
    serve(*arguments) if "--serve" in sys.argv else print(json.dumps(measure(*arguments)))
