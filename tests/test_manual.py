"""The README, the manual's pages and the notebooks run from top to bottom."""

import re
import sys
import types
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient

import dask_sampling
from dask_sampling.formats import registry
from tests.arrays import assert_same, positional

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
        r"^::: dask_sampling\.(\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    others = ["torch.BalancedBatches", "convert.report.ConversionReport"]
    assert sorted(listed) == sorted([*dask_sampling.__all__, *others])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_stored_with_outputs_and_runs_on_small_data(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setenv("DASK_SAMPLING_SMALL", "1")
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()


def test_the_format_of_the_contributors_guide_opens(tmp_path, monkeypatch):
    (example,) = examples(ROOT / "docs/contributing.md")
    module = types.ModuleType("dask_sampling.formats.zrows")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(example, vars(module))
    line = registry.Format("zrows", "zrows", registry.starts_with(b"ZROWS"))
    monkeypatch.setattr(registry, "FORMATS", [line, *registry.FORMATS])
    values = positional((95, 6), ">i2")
    module.write_example(tmp_path / "x", values, (10, 6))
    assert_same(dask_sampling.take(tmp_path / "x", [94, 3]).compute(), values[[94, 3]])
    assert_same(dask_sampling.read_labels(tmp_path / "x", 2), values[:, 2])
