"""Measure one runtime on one case, in a process that has imported nothing of that runtime.

python -m benchmarks.probe RUNTIME STEM THREADS [--serve]

STEM.npz has the case's requests, each input as NUMBER/NAME, and as "answer" the framework's own answer to the first.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Predict = Callable[..., Any]  # takes the feeds in order, and gives the only output, or a sequence of them all
FEED, FETCH = "x:0", "Identity:0"  # of every TensorFlow graph
NEW_TOKENS = 100  # that a decoder is timed on


def model_of(stem: str) -> str:
    """A case such as minilm@1x256 has its own input and answer, but shares its model."""
    return stem.rsplit("@", 1)[0] if "@" in Path(stem).name else stem


def start_mmrt(stem: str, threads: int, feeds: Feeds, kind: str = "") -> Predict:
    from mmrt import Session

    session = Session(f"{model_of(stem)}{kind}.mmrt", threads)
    return session.make_callable(FETCH if FEED in feeds else session.outputs, feeds)


def start_litert(stem: str, threads: int, feeds: Feeds) -> Predict:
    from ai_edge_litert import interpreter

    engine = interpreter.Interpreter(stem + ".tflite", num_threads=threads)
    engine.allocate_tensors()
    (source,), (result,) = engine.get_input_details(), engine.get_output_details()

    def predict(x: np.ndarray) -> Any:
        engine.set_tensor(source["index"], x)
        engine.invoke()
        return engine.get_tensor(result["index"])

    return predict


def start_litert_with_cache(stem: str, threads: int, feeds: Feeds) -> Predict:
    """Only LiteRT's newer interface can map its packed weights from a file."""
    from ai_edge_litert import compiled_model, options

    cpu = options.CpuOptions(num_threads=threads, xnnpack_weight_cache_path=stem + ".xnnpack")
    engine = compiled_model.CompiledModel.from_file(stem + ".tflite", options=options.Options(cpu_options=cpu))
    sources, results = engine.create_input_buffers(0), engine.create_output_buffers(0)
    shape = results[0].get_tensor_details()["shape"]
    count = int(np.prod(shape))

    def predict(x: np.ndarray) -> Any:
        sources[0].write(x)
        engine.run_by_index(0, sources, results)
        return results[0].read(count, np.float32).reshape(shape)

    return predict


def start_ort(library: str, stem: str, threads: int, feeds: Feeds, cached: bool = False, kind: str = "") -> Predict:
    """ONNX Runtime's cache is its optimised model, with the packed weights as external data."""
    ort = __import__(library, fromlist=["InferenceSession"])
    settings, path, names = ort.SessionOptions(), f"{model_of(stem)}{kind}.onnx", list(feeds)
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    if cached and Path(f"{path}.optimised").exists():
        path, settings.graph_optimization_level = f"{path}.optimised", ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif cached:
        settings.optimized_model_filepath = f"{path}.optimised"
        data = Path(f"{path}.data").name
        settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", data)
        settings.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    engine = ort.InferenceSession(path, settings)
    return lambda *arrays: engine.run(None, dict(zip(names, arrays, strict=False)))


def start_openvino(
    stem: str, threads: int, feeds: Feeds, cached: bool = False, kind: str = "", floats: str = "f32"
) -> Predict:
    """A TensorFlow graph is given its fixed shape, and saved so, since only a file's cache spares reading it."""
    import openvino

    core, path = openvino.Core(), Path(stem + ".xml" if FEED in feeds else f"{model_of(stem)}{kind}.onnx")
    if not path.exists():
        graph = core.read_model(model_of(stem) + ".pb")
        graph.reshape(feeds[FEED].shape)
        openvino.save_model(graph, path, compress_to_fp16=False)
    settings = {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": threads}
    settings |= {"CACHE_DIR": f"{path}.openvino"} if cached else {}
    request, names = core.compile_model(path, "CPU", settings).create_infer_request(), list(feeds)
    return lambda *arrays: request.infer(dict(zip(names, arrays, strict=False))).to_tuple()


def start_tensorflow(stem: str, threads: int, feeds: Feeds) -> Predict:
    from tensorflow.compat import v1

    limits = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=threads)
    session = v1.Session(graph=v1.Graph(), config=limits)
    with session.graph.as_default():
        v1.import_graph_def(v1.GraphDef.FromString(Path(model_of(stem) + ".pb").read_bytes()), name="")
    return session.make_callable(FETCH, [FEED])  # type: ignore[no-any-return]


RUNTIMES: dict[str, Callable[[str, int, Feeds], Predict]] = {
    "mmrt": start_mmrt,
    "mmrt.ort": partial(start_ort, "mmrt.ort"),
    "litert": start_litert,
    "litert+cache": start_litert_with_cache,
    "onnxruntime": partial(start_ort, "onnxruntime"),
    "onnxruntime+cache": partial(start_ort, "onnxruntime", cached=True),
    "openvino": start_openvino,
    "openvino+cache": partial(start_openvino, cached=True),
    "tensorflow": start_tensorflow,
}
QUANTISED = ".quantised"  # in the name of the model that ONNX Runtime's own tools have quantised
NARROW_RUNTIMES: dict[str, Callable[[str, int, Feeds], Predict]] = {
    "mmrt+int16": partial(start_mmrt, kind=".int16"),
    "mmrt+int8": partial(start_mmrt, kind=".int8"),
    "mmrt+quantised": partial(start_mmrt, kind=QUANTISED),
    "openvino+bf16": partial(start_openvino, floats="bf16"),
    "onnxruntime+quantised": partial(start_ort, "onnxruntime", kind=QUANTISED),
    "openvino+quantised": partial(start_openvino, kind=QUANTISED),
}


def save_case(stem: Path | str, requests: list[Feeds], answer: Any) -> None:
    arrays = {f"{number}/{name}": x for number, feeds in enumerate(requests) for name, x in feeds.items()}
    np.savez(f"{stem}.npz", answer=answer, **arrays)


def load_case(stem: str) -> tuple[list[Feeds], np.ndarray]:
    arrays, requests = dict(np.load(stem + ".npz")), dict[str, Feeds]()
    answer = arrays.pop("answer")
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        requests.setdefault(number, {})[name] = array
    return list(requests.values()), answer


def anonymous_mib() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[field].split()[0]) for field in ("RssAnon", "RssShmem")) / 1024


def check(runtime: str, given: Any, expected: np.ndarray) -> float:
    """Return the answer's distance from the framework's, over that one's norm. In float32 it must be slight."""
    difference = (given if isinstance(given, np.ndarray) else given[0]) - expected
    if runtime in RUNTIMES and not np.abs(difference).max() <= 1e-3 * np.abs(expected).max():
        raise SystemExit(f"{runtime} does not give the framework's answer")
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def _after(feeds: Feeds, results: Any) -> Feeds:
    """Return what a greedy decoder is fed next."""
    logits, *present = results
    following = feeds | dict(zip((name for name in feeds if name.startswith("past.")), present, strict=True))
    following["input_ids"] = logits[:, -1:].argmax(-1)
    if "attention_mask" in feeds:
        following["attention_mask"] = np.ones((len(logits), present[0].shape[2] + 1), np.int64)
    return following


def measure(runtime: str, stem: str, threads: int) -> dict[str, float]:
    """Latency is the median of one request that is repeated, and else the mean over one pass, new shapes included."""
    (feeds, *others), expected = load_case(stem)
    baseline, clock = anonymous_mib(), [perf_counter()]
    predict, arrays, average = (
        (RUNTIMES | NARROW_RUNTIMES)[runtime](stem, threads, feeds),
        list(feeds.values()),
        np.mean,
    )
    results = predict(*arrays)
    clock.append(perf_counter())
    if others or "past.0.key" in feeds:
        first = results
        for request in others or [None] * NEW_TOKENS:
            feeds = request or _after(feeds, results)
            results = predict(*feeds.values())
            clock.append(perf_counter())
    else:
        while len(clock) < 6 or (clock[-1] - clock[1] < 1 and len(clock) < 5000):
            results = predict(*arrays)
            clock.append(perf_counter())
        first, average = results, np.median
    grown = anonymous_mib() - baseline
    error = check(runtime, first, expected)
    ready, *later = np.diff(clock) * 1e3
    return {"first answer ms": ready, "latency ms": float(average(later)), "private MiB": grown, "error": error}


def serve(runtime: str, stem: str, threads: int) -> None:
    """Answer some requests, say so, and stay until standard input closes."""
    (feeds, *_), expected = load_case(stem)
    predict = RUNTIMES[runtime](stem, threads, feeds)
    for _ in range(10):
        check(runtime, predict(*feeds.values()), expected)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    arguments = sys.argv[1], sys.argv[2], int(sys.argv[3])
    serve(*arguments) if "--serve" in sys.argv else print(json.dumps(measure(*arguments)))
