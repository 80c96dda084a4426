"""Every Python example in the docs runs, page by page."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def as_case(page):
    downloads = 'from_transformers("' in "".join(examples(page))
    return pytest.param(page, marks=[pytest.mark.slow] * downloads)


@pytest.mark.parametrize("page", list(map(as_case, filter(examples, PAGES))), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(examples(page)), "utf-8")
    assert "exjax" in "".join(examples(page))
    runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_list_of_ops_is_current():
    listed = runpy.run_path(str(ROOT / "scripts/write_ops_list.py"))["page"]()
    assert (ROOT / "docs/ops.md").read_text("utf-8") == listed, "run: make ops-list"


def test_the_demo_classifies_digits():
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits/demo.py"], text=True)
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 98
