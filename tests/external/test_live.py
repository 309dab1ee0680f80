"""Live with torch, with ONNX, and with a URL."""

import functools
import http.server
import json
import threading

import pytest

import mmrt
from benchmarks.loopback import HOST
from tests.support import assert_close, flip_bit, python
from tests.support.live import arrays, publish, served
from tests.support.onnx_models import EMBEDDER_FEEDS, embedder


@pytest.mark.parametrize("lease", ["1", "0"])
def test_a_bound_module_never_gives_a_wrong_answer_when_its_file_is_overwritten(tmp_path, lease):
    code = """
        import gc, sys, torch, mmrt.torch
        from tests.support.live import *
        from tests.support import mappings

        def load(package):
            module = torch.nn.ParameterDict({name: torch.empty(SIZE, device="meta") for name in "ab"})
            mmrt.torch.bind(module, package)
            return module

        def answer(module):
            return (module["a"] - module["b"]).mean().item() / 2

        gc.disable()
        live = mmrt.Live(path := Path(sys.argv[1]), load, lambda module: module["a"].isfinite().all())
        data = content(path.parent, 2)
        guard, got = live.status()["live"]["guard"], []
        try:
            with live.pin() as module:
                path.write_bytes(b"")
                got.append(answer(module))
        except mmrt.errors.DataLossError:
            got = ["raised"]
        assert got == ([1] if guard == "leased" else ["raised"])
        path.write_bytes(data)
        assert live.reload()
        with live.pin() as module:
            assert answer(module) == 2
        del module
        live.close()
        print(mappings(path.parent), descriptors(path.parent))
    """
    assert python(code, publish(tmp_path / "current.mmrt", 1), MMRT_LEASE=lease).stdout == "[] 0\n"


def test_a_url_is_reloaded_on_request_and_its_secrets_are_never_shown(tmp_path, caplog):
    caplog.set_level("INFO", "mmrt")
    path = publish(tmp_path / "current.mmrt", 1)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://{HOST}:{server.server_port}/current.mmrt?token=hunter2"
            with mmrt.Live(url, arrays, stage=tmp_path / "stage") as live:
                assert not live.reload()
                publish(path, 2)
                assert live.reload() and served(live) == 2
                assert live.rollback().number == 1 and not live.reload() and served(live) == 1
                flip_bit(publish(path, 3), 100)
                assert not live.reload() and not live.reload() and caplog.text.count("checksum") == 1
                assert "hunter2" not in json.dumps(live.status()) + caplog.text + repr(live)
                publish(path, 3)
                assert live.reload() and served(live) == 3
        finally:
            server.shutdown()


def test_onnx_versions_are_warmed_swapped_and_rolled_back_with_their_external_data(tmp_path):
    def add(number):
        (tmp_path / str(number)).mkdir()
        return embedder(tmp_path / f"{number}/embedder.onnx", number, save_as_external_data=True, location="weights")

    def assert_serves(expected):
        with live.pin() as session:
            assert session.stats()["runs"] == 1
            assert_close(session.run("pooled", EMBEDDER_FEEDS), expected(**EMBEDDER_FEEDS), 1e-4)

    first = add(1)
    with mmrt.Live(tmp_path, settle=0) as live:
        assert_serves(first)
        second = add(2)
        (tmp_path / "2/weights").rename(tmp_path / "late")
        assert not live.reload() and "needs weights beside it" in live.status()["failure"]["error"]
        (tmp_path / "late").rename(tmp_path / "2/weights")
        assert live.reload()
        assert_serves(second)
        assert live.rollback().folder == 1
        assert_serves(first)
