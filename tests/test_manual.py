"""The manual is true: its examples run, and its links lead somewhere. tests/external runs the other examples."""

import re

import pytest

from docs import op_table
from tests.manual import PAGES, follow, plain_blocks
from tests.support import ROOT


@pytest.mark.parametrize("page", [page for page in PAGES if plain_blocks(page)])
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
