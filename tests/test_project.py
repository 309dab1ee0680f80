"""The project's own promises: its layers, its names and its demo."""

import re
import subprocess
import sys

import mmrt
from tests.support import ROOT, python
from tests.support.includes import needs_of_includes

LAYERS = [
    "errors",
    "limits",
    "dtypes",
    "coercion",
    "extras",
    "text",
    "memory",
    "cgroups",
    "threads",
    "_system",
    "_arrays",
    "_proto",
    "_core",
    "_ceiling",
    "storage",
    "staging",
    "graph",
    "formats",
    "ops",
    "passes",
    "frontends",
    "executor",
    "compiler",
    "runtime",
    "converter",
    "prepared_copy",
    "runtime.session",  # which stands above the rest of its folder, where pickles look for it
    "ort",
    "serving",
    "_torch_guard",
    "_torch_modules",
    "_torch_tensors",
    "_torch_copies",
    "_torch_pretrained",
    "torch",
    "capi",
    "cli",
    "__main__",
]


def layer_of(module):
    folder_and_file = ".".join(module.split(".")[:2])
    return folder_and_file if folder_and_file in LAYERS else module.split(".")[0]


def test_a_module_imports_only_from_its_own_layer_and_those_before_it():
    for path in (ROOT / "mmrt").rglob("*.p[yx]*"):
        own = layer_of(".".join(path.relative_to(ROOT / "mmrt").parts))
        if own in ("__init__", "__pycache__") or path.suffix == ".pyc":
            continue
        imports = re.findall(r"^\s*from mmrt(?:\.(\S+) c?import| import ([\w, ]+))", path.read_text(), re.MULTILINE)
        used = {layer_of(name) for module, names in imports for name in (module or names).split(", ")}
        assert used <= set(LAYERS[: LAYERS.index("_core" if own == "core" else own) + 1]), path


def test_every_lock_and_compiled_context_manager_is_one_that_ctrl_c_cannot_leak():
    """See mmrt/core/lock.pxi."""
    for path in (ROOT / "mmrt").rglob("*.p[yx]*"):
        if path.suffix in (".py", ".pyx", ".pxi") and path.name != "lock.pxi":
            assert not re.search(r"threading\.Lock|RLock|\ballocate_lock", path.read_text()), path
            assert path.suffix == ".py" or "def __enter__" not in path.read_text(), path


def test_no_cython_assigns_inside_a_comprehension():
    """Cython 3.1.0, the oldest that builds mmrt, compiles that into a loop whose variable is never set."""
    for path in (ROOT / "mmrt").rglob("*.p[yx][xid]"):
        assert path.suffix == ".pyi" or not re.search(r"\S.* for .*:=|:=.* for ", path.read_text()), path


def test_each_include_names_the_others_that_it_uses():
    for path, needs in needs_of_includes():
        stated = re.search(r"^# Uses .*\n(#   .*\n)*", path.read_text(), re.MULTILINE)
        assert stated and set(re.findall(r"\w+\.pxi", stated[0])) == set(needs), (path, needs)


def test_the_fuzzer_shares_only_the_tests_support_and_no_test_imports_it():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) fuzz", path.read_text(), re.MULTILINE), path
    for path in (ROOT / "fuzz").glob("*.py"):
        assert set(re.findall(r"\btests\.(\w+)", path.read_text())) <= {"support"}, path


def test_every_public_name_resolves():
    assert all(getattr(mmrt, name) for name in mmrt.__all__) and not hasattr(mmrt, "absent")


def test_the_demo_workers_agree_and_share_one_copy():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.demo"], capture_output=True, text=True, cwd=ROOT, check=True
    )
    workers = [line.split() for line in done.stdout.splitlines() if re.match(r"\d  ", line)]
    each, together = map(float, re.findall(r"([\d.]+) MB", done.stdout.splitlines()[-1]))
    assert len(workers) == 4 and len({row[1] for row in workers}) == 1
    assert each > 13 and together < 1.5 * each


def test_the_benchmarks_turn_the_peers_usage_reporting_off():
    code = "import benchmarks, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], sys.modules['openvino_telemetry'])"
    assert python(code, ORT_DISABLE_TELEMETRY="0").stdout == "1 None\n"
