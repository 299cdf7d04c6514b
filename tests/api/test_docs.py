"""Each Python example in the docs runs, and prints what the docs say that it does."""

import os
import re
import subprocess
import sys

import pytest

from purra.core.journal.events import KINDS
from tests import ROOT
from tests.error_codes import codes_in_source

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


def examples():
    for page in PAGES:
        for number, match in enumerate(EXAMPLE.finditer(page.read_text("utf-8")), 1):
            yield pytest.param(*match.groups(), id=f"{page.stem}-{number}")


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_error_code_and_event_kind_is_in_its_reference():
    for page, names in ("errors.md", codes_in_source()), ("events.md", KINDS.values()):
        text = (ROOT / "docs" / page).read_text("utf-8")
        assert [name for name in names if f"`{name}`" not in text] == []


def test_the_readme_lists_each_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
