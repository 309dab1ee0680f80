"""MMRT_TEST_SECONDS=180 makes this run for minutes."""

import json
import os
import subprocess
import sys

import pytest

from tests.stress import ACTS
from tests.support import ROOT

pytestmark = pytest.mark.alone  # races need threads that run at once


@pytest.mark.parametrize("lease", ["1", "0"], ids=["leased", "watched"])
def test_threads_that_run_assign_swap_close_and_fork_at_once_give_no_crash_hang_or_torn_value(tmp_path, lease):
    command = [sys.executable, "-m", "tests.stress", tmp_path, os.environ.get("MMRT_TEST_SECONDS", "2")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"MMRT_LEASE": lease})
    assert done.returncode == 0, done.stderr
    assert {name for name, count in json.loads(done.stdout).items() if count} == set(ACTS)
