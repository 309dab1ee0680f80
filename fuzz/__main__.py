"""Fuzz mmrt with atheris, under ASan and UBSan. It needs clang and the `fuzz` extra.

The sanitised build lies in build/fuzz/lib. A target keeps its corpus and its finds in build/fuzz/TARGET.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import atheris

import fuzz

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / "build/fuzz"
SANITIZERS = "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=undefined -fno-omit-frame-pointer"
COMPILER = {
    "CC": "clang",
    "LDSHARED": "clang -shared",
    "CFLAGS": f"{SANITIZERS} -fwrapv -w",
    "CCC_OVERRIDE_OPTIONS": "#O0 +-gline-tables-only",  # optimised, the kernels take many minutes to compile
}
RUNTIME = {
    "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so libstdc++.so.6",
    # An allocation that is too large fails, as it would on a small machine, and mmrt must then raise.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=512:quarantine_size_mb=64:"
    "malloc_context_size=6",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "PYTHONMALLOC": "malloc",  # so that ASan sees the end of every object
    "PYTHONPATH": os.pathsep.join([str(HOME / "lib"), str(ROOT), *sys.path]),
    "OPENBLAS_NUM_THREADS": "1",
}


def build() -> None:
    native = [path for pattern in ("mmrt/**/*.pyx", "mmrt/**/*.px[di]", "include/*/*") for path in ROOT.glob(pattern)]
    stamp, sources = HOME / "sources", b"".join(path.read_bytes() for path in sorted(native))
    command = [sys.executable, "setup.py", "-q", "build_py", "--build-lib", HOME / "lib"]
    if not stamp.exists() or stamp.read_bytes() != sources:
        command += ["build_ext", "--build-lib", HOME / "lib", "--build-temp", HOME / "objects"]
    subprocess.run(command, cwd=ROOT, env=os.environ | COMPILER, check=True)
    stamp.write_bytes(sources)


def sow(name: str, seeds: Path) -> None:
    shutil.rmtree(seeds, ignore_errors=True)
    seeds.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(fuzz.load(name).seeds(Path(folder))):
            (seeds / str(number)).write_bytes(seed)


def run(name: str, seconds: int, replay: list[Path]) -> int:
    sow(name, seeds := HOME / name / "seeds")
    (corpus := HOME / name / "corpus").mkdir(exist_ok=True)
    inputs = [path.resolve() for path in replay] or [f"-max_total_time={seconds}", corpus, seeds]
    command = [sys.executable, "-m", "fuzz._engine", name, "-timeout=600", "-rss_limit_mb=4096", "-print_final_stats=1"]
    before = os.times()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | RUNTIME | {"TMPDIR": scratch}
        if hasattr(fuzz.load(name), "mutate"):  # libFuzzer looks for it when it is loaded, long before atheris is
            environment["LD_PRELOAD"] += f" {next(Path(atheris.__file__).parent.glob('custom_mutator.*.so'))}"
        status = subprocess.run([*command, *inputs], cwd=corpus.parent, env=environment).returncode
    used = sum(os.times()[2:4]) - sum(before[2:4])
    outcome = f"FAILED, see {corpus.parent}" if status else "nothing found"
    print(f"{name}: {outcome}, in {time.monotonic() - began:.0f} s and {used:.0f} s of CPU", flush=True)
    return status


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(fuzz.TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: %(default)s)")
    parser.add_argument("--replay", type=Path, nargs="+", default=[], metavar="FILE", help="run only these inputs")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(fuzz.TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    build()
    statuses = [run(name, args.seconds, args.replay) for name in args.targets or fuzz.TARGETS]
    return int(any(statuses))


sys.exit(main())
