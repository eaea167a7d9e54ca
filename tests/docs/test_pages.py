import re

import pytest

from jaxpt import load_config
from tests.commands import ROOT
from tests.docs import config_reference
from tests.docs.console import HOW_TOS, REFERENCE


def test_the_config_reference_is_that_of_the_schemas():
    assert config_reference.PAGE.read_text() == config_reference.reference(), "run `make docs`"


def test_the_least_config_of_the_reference_loads(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", config_reference.PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "run.yaml").write_text(example)
    assert load_config(tmp_path / "run.yaml").model.mlp_width == 384


@pytest.mark.parametrize("page", REFERENCE + HOW_TOS, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_no_page_passes_about_200_lines_but_the_config_reference():
    long = [page for page in REFERENCE + HOW_TOS if page.read_text().count("\n") > 210]
    assert long == [config_reference.PAGE]


def test_the_readme_links_each_how_to_once_and_every_other_page():
    linked = [ROOT / each for each in re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())]
    assert sorted(each for each in linked if each in HOW_TOS) == HOW_TOS
    assert set(REFERENCE) - set(linked) == {ROOT / "README.md"}
