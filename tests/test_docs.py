"""Every snippet in the docs runs, and every link leads somewhere."""

import doctest
import re
from pathlib import Path

import pytest

import isonorm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*/*.md")]
TUTORIAL = ROOT / "docs" / "tutorial.md"
FENCE = re.compile(r"^( *)```([\w{}-]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    found = FENCE.findall(page.read_text(encoding="utf-8"))
    return [re.sub(f"(?m)^{indent}", "", code) for indent, kind, code in found if kind in languages]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def each_page(has=lambda page: True):
    return pytest.mark.parametrize(
        "page", list(filter(has, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
    )


def run(page):
    namespace = {}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page.name, "exec"), namespace)


@each_page(lambda page: blocks(page, "python") and page != TUTORIAL)
def test_snippets_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT if page.name == "README.md" else tmp_path)
    run(page)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(monkeypatch, capsys):
    monkeypatch.chdir(ROOT / "examples")
    run(TUTORIAL)
    assert capsys.readouterr().out == "".join(blocks(TUTORIAL, "text"))


@each_page(lambda page: blocks(page, "pycon"))
def test_sessions_print_what_they_show(page):
    text = "\n".join(blocks(page, "pycon"))
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    assert doctest.DocTestRunner().run(session).failed == 0


@each_page()
def test_every_block_names_its_language(page):
    """Or a snippet could escape the tests above."""
    languages = {kind for _, kind, _ in FENCE.findall(page.read_text(encoding="utf-8"))}
    assert languages <= {"python", "pycon", "sh", "text", "{toctree}", "{eval-rst}"}
    assert "```" not in prose(page)


@each_page(links)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api" / "isonorm.md").read_text(encoding="utf-8")
    names = re.findall(r"^\.\. auto\w+:: (\w+)", text, re.MULTILINE)
    assert {*names, "compat", "distributed", "functional"} == set(isonorm.__all__)


def test_the_make_targets_that_the_docs_name_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)(?=`| +[#A-Z]|$)", text, re.M)) <= set(targets)
