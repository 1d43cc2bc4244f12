"""The manual against the code."""

import re
from pathlib import Path

import pytest
from manual import PAGES, snippet, snippets

import warpfit
from warpfit import ops
from warpfit._tools import cli
from warpfit._tools.cli import check

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@each_page
def test_every_snippet_has_a_test(page):
    tests = "".join(file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    phrases = re.findall(rf'snippet\("{re.escape(page.name)}", "(.+?)"\)', tests)
    assert {snippet(page.name, words) for words in phrases} == set(snippets(page))


def test_every_public_name_is_described():
    text = {page.name: page.read_text() for page in PAGES}
    assert [name for name in ops.__all__ if f"`{name}`" not in text["pytorch.md"]] == []
    assert [name for name in warpfit.__all__ if f"`warpfit.{name}" not in text["pytorch.md"]] == []
    assert [name for name in warpfit.stats() if f"`{name}`" not in warpfit.stats.__doc__] == []


def test_a_command_s_help_has_its_module_s_details(capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", "--help"])
    assert check.__doc__.partition("\n\n")[2] in capsys.readouterr().out


def test_the_written_pages_stay_short():
    texts = (page.read_text() for page in PAGES)
    written = "".join(text for text in texts if not text.startswith("<!-- Generated"))
    without_headline = re.sub(r"<!-- table: .*\n(\|.*\n)*", "", written)
    assert 6_000 < sum(bool(re.search(r"\w", word)) for word in without_headline.split()) <= 12_000
