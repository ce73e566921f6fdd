"""The README, the manual's pages and the notebooks run from top to bottom."""

import re
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient

import dask_sampling

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: dask_sampling\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(dask_sampling.__all__)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_stored_with_outputs_and_runs_on_small_data(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setenv("DASK_SAMPLING_SMALL", "1")
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
