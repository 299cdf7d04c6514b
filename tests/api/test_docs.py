"""Each Python example in the docs runs and prints what the docs say, and each link works.

A block that opens with ```python alone is a whole program, and is run here. One that opens with
```python title="NAME" is a part of something larger, and is left to its page's own test.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from purra.core.journal.events import KINDS
from tests import ROOT
from tests.error_codes import codes_in_source

READMES = [ROOT / "README.md", ROOT / "README.zh-CN.md"]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*READMES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
PAGES_WITH_OWN_TESTS = {"tutorial.md", "recipes.md"}
BLOCK = re.compile(
    r"^```(\w*) *([^\n]*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    """A fenced code block, and the `text` block right after it, if there is one."""

    language: str
    options: str
    source: str
    output: str | None

    @property
    def title(self) -> str | None:
        found = re.fullmatch(r'title="(.+)"', self.options)
        return found and found[1]


def blocks_of(page: str | Path) -> list[Block]:
    return [Block(*found.groups()) for found in BLOCK.finditer((ROOT / page).read_text("utf-8"))]


def examples():
    for page in PAGES:
        programs = [it for it in blocks_of(page) if it.language == "python" and not it.options]
        for number, block in enumerate(programs, 1):
            yield pytest.param(block.source, block.output, id=f"{page.stem}-{number}")


def prose_of(page: Path) -> str:
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(markdown: str) -> set[str]:
    """The anchors that GitHub gives to the headings, and those that are written as HTML."""
    anchors = set(re.findall(r'<a (?:id|name)="([^"]+)"', markdown))
    seen = Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", markdown, re.MULTILINE):
        text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return anchors


def leads_somewhere(page: Path, link: str) -> bool:
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors_of(prose_of(target))


@pytest.mark.parametrize(("source", "printed"), list(examples()))
@pytest.mark.slow
def test_example(source, printed, tmp_path):
    (tmp_path / "example.py").write_text(source, "utf-8")
    is_test = re.search(r"^(class Test|(async )?def test_)", source, re.MULTILINE)
    runner = ["-m", "pytest", "-q", "--asyncio-mode=auto"] if is_test else []
    # An example that reached for a provider would find nobody there.
    nowhere = dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], "http://127.0.0.1:9")
    done = subprocess.run(
        [sys.executable, *runner, "example.py"],
        cwd=tmp_path,
        env=os.environ | nowhere,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert printed is None or done.stdout == printed


def test_no_python_block_is_left_without_a_test():
    others = [page for page in PAGES if page.name not in PAGES_WITH_OWN_TESTS]
    blocks = [(page.name, block) for page in others for block in blocks_of(page)]
    assert [name for name, it in blocks if it.language == "python" and it.options] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = set(re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)))
    assert sorted(link for link in links if not leads_somewhere(page, link)) == []


@pytest.mark.parametrize(
    ("markdown", "anchors"),
    [
        ("## Upgrading from 0.1", {"upgrading-from-01"}),
        ("# `ar serve` and `on_input`", {"ar-serve-and-on_input"}),
        ("## Labels, priorities & queues", {"labels-priorities--queues"}),
        ("## [Long-term](memory.md) memory", {"long-term-memory"}),
        ("## Errors\n### Errors", {"errors", "errors-1"}),
        ("## 安装、运行", {"安装运行"}),
    ],
)
def test_anchors_follow_the_rules_of_github(markdown, anchors):
    assert anchors_of(markdown) == anchors


def test_each_error_code_and_event_kind_is_in_its_reference():
    for page, names in ("errors.md", codes_in_source()), ("events.md", KINDS.values()):
        text = (ROOT / "docs" / page).read_text("utf-8")
        assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("readme", READMES, ids=lambda page: page.stem)
def test_the_readme_lists_each_page(readme):
    text = readme.read_text("utf-8")
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in text] == []


def test_both_readmes_give_the_same_figures():
    english, chinese = (
        re.findall(r"\d[\d,.]*\d|\d", "".join(re.findall(r"^\|.*", prose_of(it), re.MULTILINE)))
        for it in READMES
    )
    assert sorted(english) == sorted(chinese)
