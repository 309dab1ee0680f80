"""The example service, under real servers on loopback."""

import os
import signal
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import reduce

import numpy as np
import pytest

import mmrt
from benchmarks.loopback import Client, eventually, serving
from examples.service import models
from tests.support import assert_close, flip_bit, smaps

pytestmark = pytest.mark.alone  # its servers take every core

APP = "examples.service.app:app"
FILES = {"graph": "graph.mmrt", "torch": "module.mmrt"}
X = np.linspace(-1, 1, models.INPUTS).tolist()
WIDE = 4096  # 67 MB of weights in each model
UVICORN, GUNICORN, PRELOADED = ("uvicorn", []), ("gunicorn", []), ("gunicorn", ["--preload"])


class Service:
    def __init__(self, server, folder, stack):
        self.server, self.folder, self._stack = server, folder, stack

    def workers(self, count, but=()):
        """Return a connection to each worker, by its process id."""
        found = {}

        def find():
            with suppress(ConnectionError):  # a worker that is being replaced
                client = self._stack.enter_context(closing(Client(self.server.port)))
                pid = client.call("/version")[1]["worker"]
                if pid in but or found.setdefault(pid, client) is not client:
                    client.close()
            return len(found) == count

        eventually(find, 120)
        return found

    def publish(self, seed, width=32):
        """Return what each model should now answer."""
        models.write(self.folder, seed, width)
        y = reduce(lambda x, w: np.maximum(x, 0) @ w, (matrices := models.layers(seed, width))[1:], X @ matrices[0])
        return {name: (y, mmrt.open(self.folder / file).content_id) for name, file in FILES.items()}


@contextmanager
def service(folder, server, arguments, workers, **environment):
    models.write(folder, width=32)
    arguments = [*arguments, "--workers", str(workers), *["--timeout-worker-healthcheck=120"] * (server == "uvicorn")]
    environment = {"MODELS": str(folder), "WATCH": "0.05"} | environment
    with serving(server, APP, arguments, folder / "log", **environment) as running, ExitStack() as stack:
        yield Service(running, folder, stack)
    assert "Traceback" not in (folder / "log").read_text()


def answers(client, expected):
    """Say whether both models are of the expected version. No request may fail, whichever it gets."""
    current = True
    for name, (y, version) in expected.items():
        status, body = client.call(f"/{name}", {"x": X})
        assert status == 200
        if body["version"] == version:
            assert_close(np.array(body["y"]), y, 1e-4)
        else:
            current = False
    return current


def reaches(workers, expected):
    return eventually(lambda: all(answers(client, expected) for client in workers.values()))


@pytest.mark.parametrize(
    ("server", "count"),
    [(UVICORN, 4), (GUNICORN, 2), (PRELOADED, 4)],
    ids=["uvicorn", "gunicorn", "gunicorn-preload"],
)
def test_swaps_reach_every_worker_and_all_share_one_copy(tmp_path, server, count):
    with service(tmp_path, *server, count) as running:
        workers = running.workers(count)
        assert reaches(workers, running.publish(1))
        small = {pid: smaps(pid, "Anonymous") for pid in workers}
        assert reaches(workers, running.publish(2, WIDE))
        for file in FILES.values():
            path, size = (tmp_path / file).resolve(), (tmp_path / file).stat().st_size
            assert all(smaps(pid, "Rss", path) > 0.9 * size for pid in workers)
            # A bound module maps its file twice, and a page that is mapped twice counts half in each.
            assert 0.6 * size < sum(smaps(pid, "Pss", path) for pid in workers) < 1.05 * size
        assert all(smaps(pid, "Anonymous") - small[pid] < WIDE * WIDE * 4 / 8 for pid in workers)


def test_one_worker_answers_and_outlasts_bad_versions_and_an_overwrite(tmp_path):
    with service(tmp_path, *UVICORN, 1) as running:
        (client,) = (workers := running.workers(1)).values()
        assert reaches(workers, expected := running.publish(1))
        assert client.call("/graph", {"x": [1.0]})[0] == 422
        flip_bit(tmp_path / FILES["graph"], 2000)
        poisoned = {name: np.full_like(value, np.nan) for name, value in mmrt.load(tmp_path / FILES["torch"]).items()}
        mmrt.save(tmp_path / FILES["torch"], poisoned)
        for name, reason in (("graph", "checksum"), ("torch", "returned False")):
            eventually(lambda name=name, reason=reason: reason in str(client.call("/version")[1][name]["failure"]))
            eventually(lambda reason=reason: reason in (tmp_path / "log").read_text())
        assert answers(client, expected) and client.call("/ready") == (200, {"ready": True})

        assert reaches(workers, running.publish(2))
        expected = Service(None, tmp_path / "next", None).publish(3)
        for file in FILES.values():
            (tmp_path / file).write_bytes((tmp_path / "next" / file).read_bytes())
        eventually(lambda: client.call("/ready")[0] == 200)  # at once, where the kernel grants leases
        assert reaches(workers, expected)


def test_without_a_lease_a_truncated_model_makes_the_service_unready_until_it_is_replaced(tmp_path):
    with service(tmp_path, *UVICORN, 1, MMRT_LEASE="0") as running:
        (client,) = (workers := running.workers(1)).values()
        os.truncate(tmp_path / FILES["torch"], 0)
        assert [client.call("/ready")[0], *(client.call(f"/{name}", {"x": X})[0] for name in FILES)] == [503, 200, 503]
        expected = running.publish(1)
        eventually(lambda: client.call("/ready")[0] == 200)
        assert reaches(workers, expected)


def test_workers_that_an_old_master_forks_start_on_the_new_version(tmp_path):
    with service(tmp_path, *PRELOADED, 2, WATCH="1000") as running:  # so the master stays where it is
        old = running.workers(2)
        expected = running.publish(1)
        assert not any(answers(client, expected) for client in old.values())
        running.server.process.send_signal(signal.SIGHUP)
        assert all(answers(client, expected) for client in running.workers(2, but=old).values())
