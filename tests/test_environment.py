"""Where tests are meant to run, they may not skip for lack of a library or a compiler."""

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


@pytest.mark.skipif(
    os.environ.get("DASK_SAMPLING_REQUIRE_COMPILED") != "1", reason="a compiler is optional here"
)
def test_the_loops_were_compiled():
    import_module("dask_sampling.choose._loops")
