"""Session.stats."""

import json
import os

import numpy as np
import pytest

import mmrt
from mmrt import errors


def test_every_run_counts_however_it_is_made_and_however_it_ends(model):
    with mmrt.Session(model) as session:
        assert [session.stats()[key] for key in ("runs", "errors", "seconds", "plans", "programs")] == [0] * 5
        predict = session.make_callable("y", ["x"])
        for rows in (1, 2, 2):
            predict(np.ones((rows, 64)))
        session.run(["y"], {"x": np.ones((1, 64))})
        for fetch, width in (("y", 3), ("absent", 64)):
            with pytest.raises(errors.Error):
                session.run(fetch, {"x": np.ones((1, width))})
        stats = json.loads(json.dumps(session.stats()))
    assert (stats["runs"], stats["errors"], stats["plans"]) == (6, 2, 3) and stats["programs"] >= 2
    counts = list(stats["latency"].values())
    assert counts == sorted(counts) and counts[-1] == 6 and stats["seconds"] > 0
    assert stats["shared_bytes"] == os.path.getsize(model) and stats["private_bytes"] > 0
    assert (session.stats()["runs"], session.stats()["shared_bytes"]) == (6, 0)


def test_a_file_that_was_read_into_memory_is_private(model):
    stats = mmrt.Session(mmrt.open(model, mode="copy")).stats()
    assert (stats["shared_bytes"], stats["private_bytes"]) == (0, os.path.getsize(model))
