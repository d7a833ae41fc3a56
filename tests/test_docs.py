"""Every Python example in the manual runs, and every link in it resolves."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/*.md")]
NAMES = sorted(str(page.relative_to(ROOT)) for page in PAGES)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read_examples(name):
    blocks = BLOCK.findall((ROOT / name).read_text(encoding="utf-8"))
    return [code for language, code in blocks if language == "python"]


@pytest.mark.parametrize("name", [name for name in NAMES if read_examples(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    page = ModuleType("example")
    monkeypatch.setitem(sys.modules, page.__name__, page)
    monkeypatch.chdir(tmp_path)
    for code in read_examples(name):
        exec(compile(code, name, "exec"), vars(page))


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def find_anchors(page):
    titles = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", NAMES)
def test_links_resolve(name):
    page, broken = ROOT / name, []
    for link in re.findall(r"\]\((?!https?:)([\w./#-]*[.#/][\w./#-]*)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken.append(link)
    assert not broken
