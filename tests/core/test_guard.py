"""What happens when a file that is mapped is overwritten. Whatever could crash runs in a child process."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import ROOT, dense_model, python, require_lease, write_safetensors

X = np.ones((3, 64), np.float32)
OVERWRITES = {
    "cp": "cp {other} {path}",
    "cp -p with the same time": "touch -r {path} {other} && cp -p {other} {path}",
    "a shorter file": "head -c 100 {other} > {path}",
    "truncation": ": > {path}",
    "a write in place": "dd if={other} of={path} bs=64 skip=2 seek=2 count=1 conv=notrunc status=none",
}
HARMLESS = {
    "a rename over it": "mv {other} {path}",
    "a rename of it": "mv {path} {path}.old",
    "chmod": "chmod 400 {path}",
    "chmod to the same mode": "chmod u+r {path}",
    "a link": "ln {path} {path}.link",
    "removal": "rm {path}",
}
PRELUDE = """
    import mmrt, numpy as np, os, sys, threading, time
    path, command = sys.argv[1:]
    overwrite = lambda: os.system(command) == 0 or sys.exit("the command failed")

    def outcome(call, want):
        try:
            return "right" if np.array_equal(call(), want) else "WRONG"
        except mmrt.errors.DataLossError:
            return "refused"
"""


@pytest.fixture
def leased(model):
    require_lease(model)


@pytest.fixture(params=["leased", "watched"])
def state(request, monkeypatch):
    if request.param == "leased":
        request.getfixturevalue("leased")
    else:
        monkeypatch.setenv("MMRT_LEASE", "0")
    return request.param


@pytest.fixture
def other(tmp_path):
    mmrt.convert(dense_model(1)[0].save(tmp_path / "other.pb"), tmp_path / "other.mmrt")
    return tmp_path / "other.mmrt"


@pytest.fixture
def unchecked(tmp_path):
    """Two files of one size in a format that has no checksums."""
    return [write_safetensors(tmp_path / f"{n}.st", {"w": np.full(50_000, n, np.float32)}) for n in (1, 2)]


def child(code, path, command, other=None, **options):
    return python(
        textwrap.dedent(PRELUDE) + textwrap.dedent(code), path, command.format(path=path, other=other), **options
    )


def shell(command, path, other=None):
    subprocess.run(command.format(path=path, other=other), shell=True, check=True)


@pytest.mark.parametrize("command", OVERWRITES.values(), ids=OVERWRITES)
def test_after_an_overwrite_every_call_is_right_or_refused(model, other, state, command):
    code = """
        package, session, x = mmrt.open(path, mode="map"), mmrt.Session(path), np.ones((3, 64), "f")
        tensor, variable, w = package["w1"], mmrt.Variable(package["w1"]), np.array(package["w1"])
        view, y = tensor.numpy(), session.run("y", {"x": x})
        overwrite()
        calls = [
            (lambda: session.run("y", {"x": x}), y),
            (lambda: session.run("y", {"x": x[:1], "w1": w}).shape, (1, 48)),
            (lambda: package["w1"], w),
            (lambda: package.arrays()["w1"], w),
            (lambda: list(package), ["w1", "w2"]),
            (package.verify, None),
            (package.prefetch, None),
            (lambda: tensor[:], w),
            (lambda: np.from_dlpack(tensor), w),
            (lambda: (variable.assign_add(0 * w), variable.read())[1], w),
            (lambda: (mmrt.save(path + ".copy", {"w": view}), mmrt.load(path + ".copy")["w"])[1], w),
        ]
        print({outcome(*each) for each in calls}, package.guard.state, os.path.exists(path + ".copy"))
        assert package.guard.state == "changed" or np.array_equal(view, w)
    """
    expected = "{'right'} preserved True\n" if state == "leased" else "{'refused'} changed False\n"
    assert child(code, model, command, other).stdout == expected


@pytest.mark.parametrize("command", OVERWRITES.values(), ids=OVERWRITES)
def test_an_overwrite_during_runs_gives_no_wrong_answer(model, other, state, command):
    code = """
        predict, x = mmrt.Session(path, 2).make_callable("y", ["x"]), np.ones((3000, 64), "f")
        want, seen, stop = predict(x), set(), threading.Event()

        def serve():
            while not stop.is_set():
                seen.add(outcome(lambda: predict(x), want))
            seen.add(outcome(lambda: predict(x), want))

        for thread in (threads := [threading.Thread(target=serve) for _ in range(3)]):
            thread.start()
        while not seen:
            time.sleep(0.001)
        overwrite()
        stop.set()
        for thread in threads:
            thread.join()
        print(*sorted(seen))
    """
    assert child(code, model, command, other).stdout == ("right\n" if state == "leased" else "refused right\n")


@pytest.mark.parametrize("command", OVERWRITES.values(), ids=OVERWRITES)
def test_a_file_without_checksums_is_guarded_too(unchecked, state, command):
    code = """
        package = mmrt.open(path)
        overwrite()
        print(outcome(lambda: package["w"], np.ones(50_000)), outcome(lambda: package.arrays()["w"], np.ones(50_000)))
    """
    assert (
        child(code, unchecked[0], command, unchecked[1]).stdout.split()
        == [{"leased": "right"}.get(state, "refused")] * 2
    )


@pytest.mark.parametrize("command", HARMLESS.values(), ids=HARMLESS)
def test_what_leaves_the_bytes_alone_is_not_an_error(model, other, unchecked, state, command):
    session, package = mmrt.Session(model), mmrt.open(unchecked[0])
    want = session.run("y", {"x": X})
    shell(command, model, other)
    shell(command, *unchecked)
    np.testing.assert_array_equal(session.run("y", {"x": X}), want)
    assert package["w"][-1] == 1 and package.guard.state == state


def test_after_a_touch_only_a_file_that_can_be_vouched_for_carries_on(model, unchecked, tmp_path, state):
    np.savez(archive := tmp_path / "w.npz", w=np.ones(3, np.uint8))
    session, packages = mmrt.Session(model), [mmrt.open(path) for path in (archive, unchecked[0])]
    want = session.run("y", {"x": X})
    for path in (model, archive, unchecked[0]):
        shell("touch -d 2001-01-01 {path}", path)
    np.testing.assert_array_equal(session.run("y", {"x": X}), want)
    assert packages[0]["w"][0] == 1
    if state == "leased":
        assert packages[1]["w"][0] == 1
    else:
        with pytest.raises(errors.DataLossError, match=r"1\.st was overwritten or touched"):
            packages[1]["w"]


def test_another_archive_that_is_valid_in_itself_is_not_taken_for_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    np.savez(path := tmp_path / "w.npz", w=np.ones(3, np.uint8))
    package = mmrt.open(path)
    np.savez(path, w=np.zeros(3, np.uint8))
    with pytest.raises(errors.DataLossError):
        package["w"]


def test_a_feed_that_is_mapped_from_another_file_is_guarded_too(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    mmrt.save(path := tmp_path / "x.mmrt", {"x": X})
    predict, x = mmrt.Session(model).make_callable("y", ["x"]), mmrt.open(path, mode="map")["x"]
    views = x, x.numpy()[1:], np.asarray(x)
    os.truncate(path, 50)
    for view in views:
        with pytest.raises(errors.DataLossError, match=r"x\.mmrt was cut short"):
            predict(view)


def test_the_same_bytes_put_back_are_taken_but_not_by_a_call_that_saw_them_go(model, other, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    package, original = mmrt.open(model), model.read_bytes()
    with pytest.raises(errors.DataLossError), package.guard:
        shutil.copyfile(other, model)
        assert package.guard.state == "changed"
        model.write_bytes(original)
    assert package.guard.state == "watched" and package["w1"].shape == (64, 200)


@pytest.mark.parametrize("parent", ["stays", "exits"])
@pytest.mark.parametrize("command", [OVERWRITES["cp"], OVERWRITES["truncation"]], ids=["cp", "truncation"])
def test_forked_children_are_guarded_on_their_own(model, other, state, parent, command):
    code = f"""
        session, x, parent = mmrt.Session(path), np.ones((3, 64), "f"), os.getpid()
        want, (ready, done) = session.run("y", {{"x": x}}), os.pipe()
        report = lambda: os.write(1, outcome(lambda: session.run("y", {{"x": x}}), want).encode() + b" ")
        if os.fork():
            os.close(done)
            if {parent == "stays"}:
                os.read(ready, 1), report()
            os._exit(0)
        while {parent == "exits"} and os.getppid() == parent:
            time.sleep(0.001)
        if not os.fork():
            os._exit(0)  # which must not take the lease with it
        os.wait(), overwrite(), report()
    """
    outcomes = child(code, model, command, other).stdout.split()
    assert outcomes == ["right" if state == "leased" else "refused"] * (1 + (parent == "stays"))


def test_workers_share_one_copy_that_the_kernel_can_evict(tmp_path, leased, home):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(16 << 20, np.float32)})
    code = """import mmrt, os, sys
w = (package := mmrt.open(sys.argv[1]))["w"].numpy()
print(flush=True), input()
print(w.min(), os.fstat(package.file.fileno()).st_ino, package.memory().private, flush=True), input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    workers = [subprocess.Popen([sys.executable, "-c", code, path], **pipes) for _ in range(3)]
    assert all(worker.stdout.readline() for worker in workers)
    path.write_bytes(b"gone")
    for worker in workers:
        print(file=worker.stdin, flush=True)
    (report,) = {worker.stdout.readline() for worker in workers}
    assert [worker.communicate("\n")[0] for worker in workers] == [""] * 3
    (copy,) = (file for file in home.glob("*/*") if file.name != "lock")
    assert report.split() == ["1.0", str(copy.stat().st_ino), "0"]


def test_written_pages_survive_with_writers_at_work(tmp_path, leased):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.zeros((4096, 1024), np.int32)})
    code = """
        import faulthandler; faulthandler.enable()
        w = np.frombuffer(mmrt.MMapAllocation(path, 64, 16 << 20, map_private=True), np.int32).reshape(4096, 1024)
        rounds, stop = [0, 0], threading.Event()

        def count(column):
            while not stop.is_set():
                w[::2, column * 512 : column * 512 + 512] += 1
                rounds[column] += 1

        for thread in (threads := [threading.Thread(target=count, args=[column]) for column in range(2)]):
            thread.start()
        overwrite()
        stop.set()
        for thread in threads:
            thread.join()
        print(min(rounds) > 0, (w[::2] == np.repeat(rounds, 512)).all(), w[1::2].any())
    """
    assert child(code, path, OVERWRITES["truncation"]).stdout == "True True False\n"


def test_with_no_room_for_a_copy_calls_are_refused(model, other, leased):
    code = """
        import resource
        package = mmrt.open(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        overwrite()
        print(outcome(package.verify, None))
    """
    assert child(code, model, OVERWRITES["truncation"]).stdout == "refused\n"


def test_a_lease_is_taken_late_if_a_writer_had_the_file_open_and_ends_with_the_mapping(model, leased):
    code = """
        with open(path, "r+b"):
            states = [(package := mmrt.open(path)).guard.state]
        time.sleep(1.05)
        states.append(package.guard.state)
        duplicate = os.dup(package.file.fileno())
        package.close()
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse
        print(*states)
    """
    assert child(code, model, "").stdout == "watched leased\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("command", ["touch {path}", OVERWRITES["cp"]])
def test_a_worker_that_drops_its_privileges_keeps_its_lease(model, other, leased, command):
    code = """
        (opened, tell), (changed, done) = os.pipe(), os.pipe()
        package = mmrt.open(path)
        want = np.array(package["w1"])
        if not os.fork():
            os.setuid(65534), os.write(tell, b"."), os.read(changed, 1)
            while package.guard.state == "leased":
                time.sleep(0.001)
            os.write(1, outcome(lambda: package["w1"], want).encode()), os._exit(0)
        os.read(opened, 1), overwrite(), os.write(done, b"."), os.wait()
    """
    assert child(code, model, command, other).stdout == "right"


TRUNCATE_INSIDE = """
    view = (package := mmrt.open(path, mode="map"))["w1"].numpy()

    def truncate_inside():
        with package.guard:
            overwrite()
            return view.sum()
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_faulthandler_neither_displaces_the_guard_nor_is_silenced_by_it(model, when):
    enable = "    import faulthandler; faulthandler.enable()\n"
    code = (
        (enable + TRUNCATE_INSIDE if when == "before" else TRUNCATE_INSIDE + enable)
        + """
    print(outcome(truncate_inside, None), flush=True)
    import mmap
    with open(path + ".own", "w+b") as file, mmrt.open(path + ".whole").guard:
        file.truncate(4096)
        own = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        own[0]
    """
    )
    shutil.copyfile(model, f"{model}.whole")
    done = child(code, model, OVERWRITES["truncation"], check=False, MMRT_LEASE="0")
    assert (done.stdout, done.returncode) == (
        "refused\n",
        -signal.SIGBUS,
    ) and "Fatal Python error: Bus error" in done.stderr


def test_the_hosts_handlers_get_their_signals(model, state):
    code = """
        import signal
        heard, package = [], mmrt.open(path)
        for number in (signal.SIGBUS, signal.SIGURG, signal.SIGIO):
            signal.signal(number, lambda number, frame: heard.append(signal.Signals(number).name))
        with package.guard:
            signal.raise_signal(signal.SIGBUS)
        overwrite()
        for number in (signal.SIGBUS, signal.SIGURG, signal.SIGIO):
            os.kill(os.getpid(), number)
            time.sleep(0.02)
        print(*heard)
    """
    assert child(code, model, OVERWRITES["truncation"]).stdout == "SIGBUS SIGBUS SIGURG SIGIO\n"


def test_a_conversion_whose_source_changes_leaves_nothing(unchecked, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    add = mmrt.Writer.add
    monkeypatch.setattr(mmrt.Writer, "add", lambda *given: (add(*given), shutil.copyfile(*unchecked[::-1]))[0])
    with pytest.raises(errors.DataLossError):
        mmrt.convert(unchecked[0], tmp_path / "out.mmrt")
    assert not (tmp_path / "out.mmrt").exists()
