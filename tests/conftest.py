import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The folder of real public files."""
    folder = os.environ.get("DASK_SAMPLING_CORPUS")
    if not folder:
        pytest.skip("DASK_SAMPLING_CORPUS does not name a folder of real files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def _two_workers():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(_two_workers):
    """A client of two worker processes, which is the scheduler for the length of the test."""
    with dask.config.set(scheduler=_two_workers), _two_workers.as_current():
        yield _two_workers


@pytest.fixture
def no_compute():
    """A context manager inside which any dask computation fails the test."""

    def refuse(*args, **kwargs):
        pytest.fail("something was computed")

    return lambda: dask.config.set(scheduler=refuse)
