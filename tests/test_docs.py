"""The docs name only files, modules and headings that exist."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]
FOLDERS = [path for path in ROOT.iterdir() if path.is_dir() and not path.name.startswith(".")]
PATHS = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in folder.rglob("*")]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_source_files_and_benchmarks_that_are_named_exist(page):
    text = page.read_text()
    top = "|".join(folder.name for folder in FOLDERS)
    named = re.findall(rf"`((?:{top})/[\w./]+|[\w/]+\.(?:py|h|cc|cu|cuh|sh))`", text)
    paths = ["/" + name.rstrip("/") for name in named if "NAME" not in name]
    assert [name for name in paths if not any(path.endswith(name) for path in PATHS)] == []
    modules = re.findall(r"-m ((?:benchmarks|tests|tandem)[\w.]*\w)", text)
    assert [module for module in modules if not find_spec(module)] == []
