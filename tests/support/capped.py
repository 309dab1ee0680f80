"""Loading files in a process that has 1 GB of memory and bounded CPU."""

from tests.support import python

_LOAD = """
    import resource, sys, time
    import mmrt
    exec(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))  # which leaves files free to be mapped
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for path in sys.argv[2:]:
        began = time.process_time()
        try:
            print("loaded", len(mmrt.load(path)))
        except mmrt.errors.Error as error:
            print(type(error).__name__, repr(str(error))[:500])
        print(f"{time.process_time() - began:.3f} s for {path}", file=sys.stderr)
"""


def refusals(writers, folder, imports=""):
    """Return the error for the file that each of `writers` makes. `pytest -s` shows how long each took."""
    for write in writers:
        write(folder / write.__name__)
    done = python(_LOAD, imports, *(folder / write.__name__ for write in writers), OPENBLAS_NUM_THREADS="1")
    print(done.stderr)
    return dict(zip(writers, done.stdout.splitlines(), strict=True))
