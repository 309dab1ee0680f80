"""A disk that could not take a copy in the time that the kernel makes a writer wait."""

import subprocess

import numpy as np
import pytest

import mmrt
from mmrt.storage import copies
from tests.support import python, require_lease

pytestmark = pytest.mark.alone  # its copy has a deadline

# A page a second, at which the file would take minutes.
SLOW_DISK = """
#include <sys/syscall.h>
#include <unistd.h>
ssize_t sendfile(int to, int from, off_t *at, size_t size) {
    usleep(1100000);
    return syscall(SYS_sendfile, to, from, at, 4096);
}
ssize_t sendfile64(int to, int from, off_t *at, size_t size) { return sendfile(to, from, at, size); }
"""


def test_views_keep_their_bytes_in_memory_that_goes_back_with_the_process(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(1 << 17)})
    require_lease(path)
    shim = tmp_path / "slow.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=SLOW_DISK, text=True, check=True)
    code = """
        import mmrt, sys
        view = (package := mmrt.open(sys.argv[1]))["w"].numpy()
        open(sys.argv[1], "wb").close()
        print(view.all(), package.guard.state)
    """
    assert python(code, path, LD_PRELOAD=str(shim)).stdout == "True preserved\n"
    assert str(path) not in [entry.source for entry in copies.entries()]
