import re

import pytest

from tests.helpers import ROOT, strings_in_package

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose_of(PAGES[0]), flags=re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_troubleshooting_quotes_messages_that_the_package_has():
    texts = strings_in_package(besides="coverage.py")  # which quotes them too
    page = prose_of(ROOT / "docs/troubleshooting.md")
    quoted = re.findall(r"^\| `(.*?)` \|", page, flags=re.MULTILINE)
    assert quoted
    assert [words for words in quoted if not any(words in text for text in texts)] == []
