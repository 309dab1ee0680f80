"""The example service, under real servers on loopback, and the metrics that it gives."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

import mmrt
from benchmarks.loopback import Client, each_worker, eventually, serving
from tests.support import ROOT, assert_close, smaps, text_models
from tests.support.live import arrays, publish, publish_graph, served

pytestmark = pytest.mark.alone  # its servers take every core

NAMES, TEXTS = ("embedder", "reranker"), ["red fish", "green", "blue blue fish red"]


def add_version(folder, number, width=8, *, convert=True):
    for name in NAMES:
        model = text_models.write(folder / "upload", name, number, width)
        if convert:
            mmrt.convert(model, model.with_suffix(".mmrt"))
        (folder / name).mkdir(exist_ok=True)
        (folder / "upload").rename(folder / name / str(number))


@contextmanager
def service(folder, server, arguments, workers, **environment):
    settings = {"MODELS": str(folder), "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics")} | environment
    arguments = [*arguments, f"--workers={workers}"]
    with serving(server, "examples.service.app:app", arguments, folder / "log", **settings) as running:
        yield running
    assert "Traceback" not in (folder / "log").read_text()


def versions(client, texts=TEXTS):
    """Return the versions that answered, whose answers must be right."""
    (_, embedded), (_, ranked) = (
        client.call(path, {"query": "fish", "texts": texts}) for path in ("/embed", "/rerank")
    )
    got = np.array(embedded["embeddings"])
    sums = text_models.sums(texts, embedded["version"], got.shape[1])
    assert_close(got, sums / np.linalg.norm(sums, axis=1, keepdims=True), 1e-4)
    if embedded["version"] == ranked["version"]:
        assert_close(np.array(ranked["scores"]), sums[:, 0], 1e-4)
    return {embedded["version"], ranked["version"]}


def reaches(workers, number):
    return eventually(lambda: all(versions(client) == {number} for client in workers.values()))


def samples(text, name, /, **labels):
    from prometheus_client.parser import text_string_to_metric_families

    found = [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]
    return [each for each in found if each.name == name and labels.items() <= each.labels.items()]


def test_the_example_is_short():
    assert sum(len(path.read_text().splitlines()) for path in (ROOT / "examples/service").glob("*.py")) < 100


def test_preloaded_workers_follow_the_folders_share_one_copy_and_report_for_one_another(tmp_path):
    def call_often(seed):
        with closing(Client(running.port)) as client:
            return {number for _ in range(10) for number in versions(client, TEXTS[seed % 3 :])}

    def each_reports(name, /, **labels):
        found = samples(next(iter(workers.values())).call("/metrics")[1], name, **labels)
        return [each.value for each in found if int(each.labels["worker"]) in workers]

    add_version(tmp_path, 1, convert=False)
    with service(tmp_path, "gunicorn", ["--preload"], 2) as running, each_worker(running.port, 2) as workers:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(call_often, range(8))) == [{1}] * 8
        assert eventually(lambda: sum(each_reports("mmrt_batcher_requests_total", name="embed")) == 80)

        add_version(tmp_path, 2, 1 << 14)
        assert reaches(workers, 2)
        path = (tmp_path / "reranker/2/model.mmrt").resolve()
        assert all(smaps(pid, "Pss", path) < 0.6 * smaps(pid, "Rss", path) for pid in workers)

        (tmp_path / "embedder/3").mkdir()
        (tmp_path / "embedder/3/model.mmrt").write_bytes(path.read_bytes()[:5000])
        for name in NAMES:
            shutil.rmtree(tmp_path / name / "2")
        assert reaches(workers, 1)
        assert eventually(lambda: each_reports("mmrt_live_version", name="embedder") == [1, 1])
        assert each_reports("mmrt_swap_failing", name="embedder") == [1, 1]

        running.process.send_signal(signal.SIGHUP)
        with each_worker(running.port, 2, but=workers) as replaced:
            assert reaches(replaced, 1)


def test_a_bad_request_is_a_4xx_and_a_lost_model_a_503_until_there_is_another(tmp_path):
    add_version(tmp_path, 1)
    with service(tmp_path, "uvicorn", [], 1, MMRT_LEASE="0") as running, closing(Client(running.port)) as client:
        bodies = [b"{", {"texts": []}, {"texts": "red"}, {"texts": [1]}, [], {"texts": ["red"]}]
        assert [client.call("/rerank", body)[0] for body in bodies] == [400, 422, 422, 422, 422, 422]
        assert versions(client, TEXTS * 30) == {1}
        os.truncate(tmp_path / "embedder/1/model.mmrt", 0)
        assert [client.call("/ready")[0], client.call("/embed", {"texts": TEXTS})[0]] == [503, 503]
        add_version(tmp_path, 2)
        assert eventually(lambda: client.call("/ready")[0] == 200) and reaches({0: client}, 2)


def test_a_collector_reports_sessions_batchers_and_lives(tmp_path, monkeypatch):
    from prometheus_client import CollectorRegistry, generate_latest

    def value(metric, name, **labels):
        (sample,) = samples(generate_latest(registry), f"mmrt_{metric}", name=name, **labels)
        return sample.value

    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    session, live = mmrt.Session(path := publish_graph(tmp_path / "graph.mmrt", 1)), mmrt.Live(path)
    named = {"session": session, "live": live, "batcher": mmrt.Batcher(session.make_callable("y", ["x"]), 4)}
    (registry := CollectorRegistry()).register(mmrt.Collector(named))
    named["batcher"](np.ones((1, 64)))
    with pytest.raises(mmrt.errors.InvalidArgumentError):
        named["batcher"](np.ones((3, 5)))
    assert [value(metric, "session") for metric in ("runs_total", "run_errors_total", "run_seconds_count")] == [2, 1, 2]
    assert [value("batch_size_bucket", "batcher", le=bound) for bound in ("1.0", "4.0", "+Inf")] == [1, 2, 2]
    assert value("shared_bytes", "session") == value("shared_bytes", "live") == path.stat().st_size
    for number in (2, 3):
        served(live)
        publish_graph(path, number)
        live.reload()
    (tmp_path / "next").write_text("no model")
    os.replace(tmp_path / "next", path)
    live.reload()
    metrics = "runs_total", "live_version", "swaps_total", "failed_swaps_total", "swap_failing"
    assert [value(metric, "live") for metric in metrics] == [2, 3, 2, 1, 1]
    assert value("live_info", "live", content_id=live.version.content_id) == 1
    named["copied"] = mmrt.Live(weights := publish(tmp_path / "w.mmrt", 1), arrays, mode="copy")
    assert (value("shared_bytes", "copied"), value("private_bytes", "copied")) == (0, weights.stat().st_size)
    with pytest.raises(mmrt.errors.InvalidArgumentError, match="a dict from names"):
        mmrt.Collector([session])


def test_a_worker_that_has_ended_leaves_the_metrics(tmp_path, model):
    def workers():
        return {sample.labels["worker"] for family in collector.collect() for sample in family.samples}

    collector = mmrt.Collector({"model": mmrt.Session(model)}, folder := tmp_path / "metrics")
    (own,) = folder.iterdir()
    other = shutil.copy(own, folder / f"1-{own.name}")
    assert workers() == {"1", str(os.getpid())}
    os.utime(other, (0, 0))
    assert workers() == {str(os.getpid())} and not os.path.exists(other)


def test_torch_tensors_are_batched_as_arrays_are():
    import torch

    batched = mmrt.Batcher(lambda x: sizes.append(len(x)) or {"y": x * 2}, 2)
    sizes, x = [], torch.arange(10.0).reshape(5, 2)
    assert torch.equal(batched(x)["y"], x * 2) and sizes == [2, 2, 1]
