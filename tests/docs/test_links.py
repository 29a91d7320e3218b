"""Links between the pages lead somewhere, and so do the pages that source files name."""

import re

import pytest

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE_FOLDERS = ("tpcompile", "tpcompile_cli", "kernels", "bench", "examples", "tests")


def prose_of(page):
    """Without code blocks, in which a comment looks like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    return re.findall(r"\]\((?!\w+:)(.*?)\)", re.sub(r"`[^`]*`", "", prose_of(page)))


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [link for link in links_of(page) if not resolves(link, page.parent, page)] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {ROOT / link.partition("#")[0] for link in links_of(readme)}
    assert set(PAGES) - linked == {readme}


def test_pages_that_source_files_name_exist():
    named = [
        (str(source.relative_to(ROOT)), link)
        for folder in SOURCE_FOLDERS
        for source in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text())
    ]
    assert named
    assert [(source, link) for source, link in named if not resolves(link, ROOT)] == []
