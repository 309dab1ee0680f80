"""A tensor that the C API hands out has passed its checksum, and keeps its bytes whatever is done to its file."""

import ctypes
import os
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import flip_bit

SOURCE = """
#include "mmrt.h"

static mmrt_tensor held;

const void *hold(const char *path, const char *name) {
    mmrt_package *package = mmrt_open(path);
    int failed = !package || mmrt_get(package, name, &held);
    mmrt_close(package);
    return failed ? NULL : held.data;
}

void release(void) { mmrt_release(&held); }
"""
WEIGHTS = np.arange(300_000, dtype=np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    built = tmp_path_factory.mktemp("c") / "holder.so"
    includes = f"-I{mmrt.get_include()}", f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", "-shared", "-fPIC", *includes, "-o", built, "-xc", "-"], input=SOURCE, text=True, check=True)
    loaded = ctypes.PyDLL(str(built))  # which raises the error that a call leaves set
    loaded.hold.restype = ctypes.c_void_p
    return loaded


@pytest.fixture
def path(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {"w": WEIGHTS})
    return tmp_path / "w.mmrt"


@pytest.mark.parametrize("lease", ["0", "1"])
def test_a_held_tensor_outlasts_an_overwrite(library, path, monkeypatch, lease):
    monkeypatch.setenv("MMRT_LEASE", lease)
    address = library.hold(os.fsencode(path), b"w")
    path.write_bytes(bytes(path.stat().st_size))
    assert ctypes.string_at(address, WEIGHTS.nbytes) == WEIGHTS.tobytes()
    library.release()


def test_a_damaged_or_missing_tensor_is_refused(library, path):
    with pytest.raises(errors.NotFoundError, match="'v'"):
        library.hold(os.fsencode(path), b"v")
    flip_bit(path, 5000)
    with pytest.raises(errors.DataLossError, match="'w' does not match its checksum"):
        library.hold(os.fsencode(path), b"w")
