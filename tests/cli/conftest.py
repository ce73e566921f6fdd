import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from dask_sampling.cli.main import cli


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder. An unexpected exception propagates."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        result = CliRunner().invoke(
            cli, [*command.split(), *map(str, more)], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def labels():
    return np.random.default_rng(0).permutation(np.repeat([-1, 2, 10], [30, 560, 10]))


@pytest.fixture
def data(tmp_path, labels):
    """``big.h5``, with the datasets ``x`` and ``y``; the value is that of ``x``."""
    values = np.arange(600 * 4, dtype="float32").reshape(600, 4)
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(10, 4), compression="gzip")
        file["y"] = labels
    return values
