import dask
import pytest

from tests.convert import stores


@pytest.fixture
def six_tasks(monkeypatch):
    """With ``SMALL``, give each shard of ``VALUES`` a tile, and a task, of its own."""
    monkeypatch.setattr("dask_sampling.convert.tasks._MOST_PARTS_IN_TASK", 1)
    with dask.config.set({"array.chunk-size": stores.VALUES[:100].nbytes}):
        yield


@pytest.fixture
def source(tmp_path):
    return stores.source_in(tmp_path)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture(params=[3, 2], ids=["format3", "format2"])
def zarr_format(request):
    return request.param
