"""Follows a page of the manual as a reader would: each code block in order, in one folder.

`make` only checks its target, and `pip install` that the packages are there. .ci/run and test_install.py run the two.
"""

import os
import re
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import mmrt
from benchmarks.mobilenet import mobilenet_v2
from tests.support import ROOT
from tests.support.onnx_models import embedder
from tests.support.saved_models import write_saved_model

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

_EXTERNAL = r"import (keras|torch|mmrt\.torch|mmrt\.ort)|from prometheus_client|pip install ray|pytest -m external"
_SHELL = f"""set -euo pipefail
mmrt() {{ python -m mmrt "$@"; }}
make() {{ command make --dry-run --directory '{ROOT}' "$@"; }}
pip() {{ shift; for name; do [ "$name" = . ] || python -c "import importlib.metadata as m; m.version('$name')"; done; }}
"""


def blocks(page):
    """Return the language and the text of each block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def plain_blocks(page):
    """Return those before the first that needs another framework."""
    return list(takewhile(lambda block: not re.search(_EXTERNAL, block[1]), blocks(page)))


def needs_onnx(page):
    return "beside a `model.onnx`" in (ROOT / page).read_text()


def follow(page, chosen, folder, wrapper=()):
    """Run the `chosen` blocks of a page, and return what they print."""
    _furnish(folder, page)
    steps = [_step(language, block, folder) for language, block in chosen]
    script = "\n".join(["import subprocess", *steps, "print('the end')"])
    settings = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [*wrapper, sys.executable, "-u", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=folder, env=os.environ | settings)
    assert done.returncode == 0 and done.stdout.endswith("the end\n"), done.stdout + done.stderr
    return done.stdout


def _furnish(folder, page):
    """Put there what the page says its examples run beside."""
    text = (ROOT / page).read_text()
    clone = ["mmrt", "include", "tests", "docs", "benchmarks"] if "# add to " in text else []
    for name in ["examples", *clone]:
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    if needs_onnx(page):
        embedder(folder / "model.onnx")
    elif "run in order, beside" in text:
        mmrt.convert((g := mobilenet_v2()).save(folder / "frozen.pb"), folder / "model.mmrt")
        signature = {"inputs": {"image": "image:0"}, "outputs": {"logits": "logits:0"}}
        write_saved_model(folder / "saved_model", g.graph, {}, {"serving_default": signature})


def _step(language, block, folder):
    """Return the Python that runs a block. One that edits the clone does so at once."""
    edit = re.fullmatch(r"# (?:add to|in) (\S+)\n(.*)", block, re.DOTALL)
    if edit and language == "diff":
        old, new = (re.sub(r"(?m)^.", "", re.sub(rf"(?m)^[{sign}].*\n", "", edit[2])) for sign in "+-")
        text = (folder / edit[1]).read_text()
        assert old in text
        (folder / edit[1]).write_text(text.replace(old, new))
    elif edit:
        with open(folder / edit[1], "a") as file:
            file.write(edit[2])
    elif language == "sh":
        return f"subprocess.run(['bash', '-c', {_SHELL + block!r}], check=True)"
    else:
        assert language == "python", f"no test runs a block of {language!r}"
        return block
    return ""
