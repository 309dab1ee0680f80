"""Doing a job many times leaves nothing behind. For a million times, see `tests.leaks`."""

import json

import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("job", "repeats"),
    [("opens", 5000), ("runs", 4000), ("mistakes", 4000), ("assigns", 9000), ("sessions", 1100), ("swaps", 30)],
)
def test_repeating_a_job_leaks_no_descriptor_thread_mapping_or_memory(tmp_path, job, repeats):
    grown = json.loads(
        python("import sys, tests.leaks; tests.leaks.main(*sys.argv[1:])", tmp_path, job, repeats).stdout
    )
    assert max(grown["descriptors"], grown["threads"], grown["mapped files"]) <= 0
    # The allocators, and the caches that are bounded, come and go by about this much.
    assert grown["mappings"] <= 4 and grown["private bytes"] < 1 << 20 and grown["objects"] < 20 + repeats / 20
