"""The docs against the code: the pages that are written from it, and the names and links in all the others."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from headway.config import Config
from headway.config.reading import Columns
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Between Headway's own processes.
INTERNAL_VARIABLES = {"HEADWAY_ASSIGNMENT", "HEADWAY_NODE", "HEADWAY_POD_ADDRESS"}
# They look like settings.
NO_SETTINGS = re.compile(
    r"\w+\.(py|md|toml|json|jsonl|safetensors|csv|txt)|model\.(layers|norm|embed_tokens)|sharding\.shard"
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    for block in MarkdownIt().enable("table").parse(page.read_text()):
        yield from block.children or [block]


def anchors(page):
    """As GitHub makes them."""
    blocks = MarkdownIt().parse(page.read_text())
    headings = [text.content for tag, text in pairwise(blocks) if tag.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code(page):
    """Spans, and blocks that are neither Python nor a program's output."""
    found = [it for it in tokens(page) if it.type == "code_inline" or it.info in ("sh", "toml")]
    return [token.content.replace("\\\n", " ") for token in found]


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_reference_is_current(page):
    assert page.read_text() == reference.PAGES[page](), "run python scripts/reference.py"


def test_every_setting_and_argument_is_explained():
    assert [page.name for page, render in reference.PAGES.items() if "|  |\n" in render()] == []


def test_the_reference_has_every_variable_of_headway():
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r"HEADWAY_[A-Z_]+", reference.VARIABLES))
    assert set(re.findall(r'"(HEADWAY_[A-Z_]+)"', source)) - INTERNAL_VARIABLES == named


@each_page
def test_links_and_anchors_resolve(page):
    links = [unquote(token.attrs.get("href") or token.attrs.get("src") or "") for token in tokens(page)]
    broken = []
    for link in (link for link in links if link and "://" not in link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {it.attrs.get("href") for it in tokens(PAGES[0])}


@each_page
def test_the_settings_that_are_named_exist(page):
    known = {*Config().flat(), *(f"data.columns.{name}" for name in Columns.model_fields)}
    sections = "|".join(Config.model_fields)
    pattern = rf"(?<![\w./-])(?:data\.columns|{sections})\.[a-z_0-9]+\b(?!\()"
    named = {name for text in code(page) for name in re.findall(pattern, text)}
    assert {name for name in named - known if not NO_SETTINGS.fullmatch(name)} == set()


@each_page
def test_the_flags_that_are_named_exist(page):
    flags = {name: {"--help"}.union(*(it.names for it in found)) for name, _, found in reference.commands()}
    names = "|".join(sorted(flags, key=len, reverse=True))
    lines = (found for text in code(page) for found in re.findall(rf"\b({names})\b([^\n|;&#]*)", text))
    unknown = [
        f"{command} {flag}"
        for command, rest in lines
        for flag in re.findall(r"(?<!\S)--[a-z][a-z-]*", rest.partition(" -- ")[0])
        if flag not in flags[command]
    ]
    assert unknown == []
