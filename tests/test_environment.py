"""Where the tests of PyTorch are meant to run, they may not skip for lack of a library."""

import os
from importlib import import_module

import pytest


@pytest.mark.skipif(
    os.environ.get("DASK_SAMPLING_REQUIRE_TORCH") != "1", reason="PyTorch is optional here"
)
@pytest.mark.parametrize(
    "module", ["torch", "torchdata.stateful_dataloader", "lightning", "accelerate"]
)
def test_pytorch_and_its_trainers_can_be_imported(module):
    import_module(module)
