"""A daemon closes every descriptor, and its next files take the same numbers. mmrt must leave those alone."""

import textwrap

import numpy as np
import pytest

import mmrt
from tests.support import python, require_lease, write_safetensors

PRELUDE = """
    import fcntl, gc, mmrt, numpy as np, os, sys, time
    path = sys.argv[1]

    def daemonise(name=None):
        '''Return files of the host's on every number that was open.'''
        highest = max(map(int, os.listdir("/proc/self/fd")))
        os.closerange(3, 1024), os.chdir("/")
        return [open(name or f"{path}.{n}.log", "rb" if name else "w+b", 0) for n in range(3, highest + 1)]

    def states(files):
        return [
            (os.fstat(f.fileno())[1:7], f.tell(), fcntl.fcntl(f, fcntl.F_GETFL), fcntl.fcntl(f, fcntl.F_GETLEASE))
            for f in files
        ]

    def fork(job):
        if not os.fork():
            try:
                job(), os._exit(0)
            finally:
                os._exit(1)
        assert os.wait()[1] == 0
"""


def child(code, path, **options):
    return python(textwrap.dedent(PRELUDE) + textwrap.dedent(code), path, **options).stdout


@pytest.fixture(params=["w.mmrt", "w.safetensors"])
def path(request, tmp_path):
    save = mmrt.save if request.param == "w.mmrt" else write_safetensors
    save(tmp_path / request.param, {"w": np.ones(50_000, np.float32)})
    return tmp_path / request.param


@pytest.mark.parametrize("lease", ["0", "1"])
@pytest.mark.parametrize("hosts", ["None", "path"], ids=["logs", "the same file"])
def test_a_model_serves_on_and_the_hosts_files_are_untouched(path, lease, hosts):
    code = f"""
        used, dropped, forked = (mmrt.open(path, mode="map") for _ in range(3))
        before = states(files := daemonise({hosts}))
        del dropped

        def use(package):
            assert np.from_dlpack(package["w"]).all() and package["w"][-1] == 1
            package.evict(), package.close()
            assert states(files) == before

        use(used), fork(lambda: use(forked)), use(forked), use(mmrt.open(path))
    """
    child(code, path, MMRT_LEASE=lease)


def test_a_model_that_is_opened_again_keeps_the_number_that_its_first_opening_had(path):
    code = """
        first = mmrt.open(path)
        number = first.file.fileno()
        os.closerange(3, 1024)
        second = mmrt.open(path)
        del first
        print(second.file.fileno() == number, os.path.samestat(os.fstat(number), os.stat(path)))
    """
    assert child(code, path) == "True True\n"


def test_views_get_their_lease_back_with_no_call(path):
    require_lease(path)
    code = """
        view, files = mmrt.load(path)["w"], daemonise()
        while f":{os.stat(path).st_ino} " not in open("/proc/locks").read():
            time.sleep(0.05)
        open(path, "wb").close()
        print(view.all())
    """
    assert child(code, path) == "True\n"


def test_a_change_meanwhile_is_noticed_and_a_rename_is_harmless(path):
    code = """
        import shutil
        changed, replaced = (mmrt.open(each, mode="map") for each in (path, shutil.copy(path, path + "2")))
        files = daemonise()
        os.rename(shutil.copy(path, path + "3"), path + "2")
        os.truncate(path, 100)
        print(changed.guard.state, np.from_dlpack(replaced["w"]).all())
    """
    assert child(code, path, MMRT_LEASE="0") == "changed True\n"


def test_a_writer_fails_and_a_kept_version_is_refused_without_touching_them(tmp_path):
    code = """
        from mmrt._core import EntryLock
        mmrt.save(path, {"w": [1]})
        live = mmrt.Live(path, lambda package: package.arrays())
        mmrt.save(path, {"w": [2]}), live.reload()
        writer = mmrt.Writer(path + ".new")
        (lock := EntryLock(path + ".entry")).acquire()
        before = states(files := daemonise())
        for job in (lambda: writer.add("w", np.ones(1 << 20)), live.rollback):
            try:
                job()
            except mmrt.errors.FailedPreconditionError as error:
                print("closed" in str(error))
        fork(lambda: states(files) == before or 1 / 0)
        with live.pin() as arrays:
            print(arrays["w"])
        live.close(), lock.release()
        del writer, live, lock
        gc.collect()
        print(states(files) == before)
    """
    assert child(code, tmp_path / "w.mmrt") == "True\nTrue\n[2]\nTrue\n"
