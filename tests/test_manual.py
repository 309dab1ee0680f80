"""The manual is true: its examples run, and its links lead somewhere. tests/external runs the other examples."""

import inspect
import re
from contextlib import suppress
from pkgutil import resolve_name

import pytest

import mmrt
from docs import op_table
from tests.support import ROOT
from tests.support.manual import PAGES, follow, needs_onnx, plain_blocks


@pytest.mark.parametrize("page", [page for page in PAGES if plain_blocks(page) and not needs_onnx(page)])
def test_the_examples_run(page, tmp_path):
    follow(page, plain_blocks(page), tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"(?<!\")\]\((?!https:)([^#)]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_table_of_ops_is_the_registrys():
    assert f"\n\n{op_table.table()}\n" in op_table.PAGE.read_text(), "run `python -m docs.op_table`"


@pytest.mark.parametrize("of_torch", [False, pytest.param(True, marks=pytest.mark.external)])
def test_the_api_gives_each_public_signature_as_it_is(of_torch):
    table = (ROOT / "docs/api.md").read_text().split("## Signatures")[1].split("## ")[0]
    documented = dict(re.findall(r"`([\w.]+)(\(.*?\))`", table))
    assert {name.split(".")[0] for name in documented} == {*mmrt.__all__, "ort", "torch"} - {"errors"}
    for name in [name for name in documented if name.startswith("torch.") == of_torch]:
        with suppress(ValueError):  # a compiled callable has no signature to compare with
            found = inspect.signature(resolve_name(f"mmrt.{name}"))
            shown = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
            assert str(inspect.Signature(shown)).replace(repr(mmrt.Session), "Session") == documented[name], name
