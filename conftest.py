"""Leaves out what cannot even be imported without PyTorch, where that is not installed.

Other tests of PyTorch skip themselves. ``tests/test_environment.py`` fails if it should be there.
"""

from importlib.util import find_spec

import pytest

HAS_TORCH = find_spec("torch") is not None
# Every module is imported, to look for doctests.
MODULES_WITH_TORCH = [
    "dask_sampling/torch.py",
    "dask_sampling/batches/passes.py",
    "tests/batches/accelerated.py",
    "tests/batches/two_ranks.py",
]
PAGE_WITH_TORCH = "tests/test_manual.py::test_the_examples_of_a_page_run[training.md]"

collect_ignore = [] if HAS_TORCH else MODULES_WITH_TORCH


def pytest_runtest_setup(item):
    if item.nodeid == PAGE_WITH_TORCH and not HAS_TORCH:
        pytest.skip("the page's examples need PyTorch")
