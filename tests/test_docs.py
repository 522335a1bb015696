"""The manual leads nowhere that does not exist, and the page on the architecture keeps up with the tree."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
TOP_FOLDERS = (".ci", "benchmarks", "deploy", "docs", "kernels", "launcher", "proto", "shard", "tests")
MAPPED_PACKAGES = ("launcher", "launcher/router", "launcher/supervisor", "shard")

# A route starts with a slash, and so is no path.
PATH = re.compile(r"[\w.][\w./-]*(/|/run|\.(py|h|cpp|js|proto|toml|txt))")
NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)*")


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def anchors_of(page):
    """As GitHub makes them of the headings."""
    tokens = tokens_of(page)
    anchors = set()
    seen = Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(child.content for child in tokens[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return anchors


def broken_links_of(page):
    broken = []
    for token in inline_tokens_of(page):
        target = token.attrGet("href") or token.attrGet("src")
        if not target or urlsplit(target).scheme:
            continue
        path, _, anchor = unquote(target).partition("#")
        linked = page.parent / path if path else page
        if not linked.exists() or (anchor and anchor not in anchors_of(linked)):
            broken.append(target)
    return broken


@pytest.fixture(scope="module")
def tree():
    paths = list(ROOT.iterdir())
    for folder in TOP_FOLDERS:
        paths += (ROOT / folder).rglob("*")
    return [path for path in paths if "__pycache__" not in path.parts]


@pytest.fixture(scope="module")
def quoted():
    """What the page on the architecture writes as code."""
    return {token.content for token in inline_tokens_of(ARCHITECTURE) if token.type == "code_inline"}


def test_every_link_and_image_has_a_target():
    broken = {str(page.relative_to(ROOT)): broken_links_of(page) for page in PAGES}
    assert {page: links for page, links in broken.items() if links} == {}


def test_a_missing_file_heading_or_image_counts_as_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `run` command, again\n\n[a](#the-run-command-again) [b](page.md) [c](https://example.com/gone.md)\n\n"
        "| Links |\n|---|\n| [d](gone.md) [e](page.md#gone) ![f](gone.png) |\n"
    )
    assert broken_links_of(page) == ["gone.md", "page.md#gone", "gone.png"]


def test_the_architecture_names_only_paths_that_exist(tree, quoted):
    """It gives most of them from some folder that the text has named, so any path that ends so will do."""
    existing = [f"/{path.relative_to(ROOT)}" for path in tree]
    named = [text.rstrip("/") for text in quoted if PATH.fullmatch(text)]
    assert "launcher/config/schema.py" in named
    assert [path for path in named if not any(each.endswith(f"/{path}") for each in existing)] == []


def test_the_architecture_names_only_what_the_code_has(tree, quoted):
    """The parts of a name such as `Unit.poll` must be in one file."""
    sources = [path for path in tree if path.suffix in (".py", ".proto") and path != Path(__file__)]
    words_by_file = [set(re.findall(r"\w+", path.read_text())) for path in sources]
    names = [text for text in quoted if NAME.fullmatch(text) and not PATH.fullmatch(text)]
    assert "Unit.poll" in names
    assert [name for name in names if not any(words.issuperset(name.split(".")) for words in words_by_file)] == []


@pytest.mark.parametrize("parent", MAPPED_PACKAGES)
def test_the_architecture_maps_every_package(parent, quoted):
    top = parent.partition("/")[0]
    packages = [f"{file.parent.relative_to(ROOT / top)}/" for file in (ROOT / parent).glob("*/__init__.py")]
    assert packages
    assert [package for package in packages if package not in quoted] == []
