import gc
import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

from tests import internals, servers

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

# An idle cluster would spend a fifth of a core on watching itself, for the whole session.
_SELDOM_WATCHING = {
    "distributed.admin.tick.interval": "10s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.admin.tick.limit": "60s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.memory.monitor-interval": "10s",
    "distributed.worker.profile.enabled": False,
}


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    # Every full collection would otherwise walk all the libraries, and what earlier tests keep.
    gc.collect()
    gc.freeze()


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

    with dask.config.set(_SELDOM_WATCHING):
        workers = LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
    with workers, Client(workers, set_as_default=False) as client:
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


@pytest.fixture
def quick_retries(monkeypatch):
    """Keep the number of attempts at a request, and all but drop the waits, in this process."""
    internals.shorten_waits(monkeypatch)


@pytest.fixture
def http_server(tmp_path, quick_retries):
    """An HTTP server over ``tmp_path``: see ``servers.HttpServer``."""
    with servers.serve_http(tmp_path) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _seaweedfs(request, tmp_path_factory):
    # A new server holds uploads back for its first 15 s, so it starts while other tests run.
    weed = servers.find_weed()
    if weed and any("s3" in getattr(item, "fixturenames", ()) for item in request.session.items):
        with servers.SeaweedFS(weed, tmp_path_factory.mktemp("seaweedfs")) as server:
            yield server
    else:
        yield None


@pytest.fixture(scope="session")
def _bucket(_seaweedfs, tmp_path_factory):
    weed = servers.find_weed()
    if weed is None:
        reason = "SeaweedFS is not installed: run `make test`, or set DASK_SAMPLING_WEED"
        required = os.environ.get("DASK_SAMPLING_REQUIRE_S3") == "1"
        (pytest.fail if required else pytest.skip)(reason)
    # A test that asks for the fixture only as it runs was not foreseen.
    with _seaweedfs or servers.SeaweedFS(weed, tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server.bucket()


@pytest.fixture
def s3(_bucket):
    """An empty folder on a real S3 server: see ``servers.Bucket``."""
    return _bucket.folder()
