"""Every Python block of the README and the docs runs, in order, page by page."""

import multiprocessing
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n(?s:(.*?))^```$", re.MULTILINE)
# Each page gets a process without tdahub in it, forked from one that has these slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "sklearn.datasets", "scipy.stats"])


def code_of(page):
    return "\n".join(code for skipped, code in BLOCK.findall(page.read_text()) if not skipped)


def links_of(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", BLOCK.sub("", page.read_text()))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in links]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


# The tutorial runs as a notebook, in its own test.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_of(p) and p.stem != "tutorial"], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    (tmp_path / "page.py").write_text(code_of(page))
    monkeypatch.chdir(tmp_path)
    run = PROCESSES.Process(target=runpy.run_path, args=(str(tmp_path / "page.py"), {}, "__main__"))
    run.start()
    run.join()
    assert run.exitcode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading_in_it(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path)


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {path for path, _ in links_of(readme)} == {readme}
