"""Credentials reach the server, and nothing that a person or a log sees."""

import traceback

import fsspec
import pytest

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same
from tests.stores import ROWS, VALUES, write

# In two parts, as a traceback quotes the lines of this file.
SECRET = "hunter" + "2sesame"
OPTIONS = {"headers": {"X-Token": f"Bearer {SECRET}-header"}}


def signed(url):
    return url.replace("://", f"://ada:{SECRET}-password@") + f"?signature={SECRET}-query"


def everything_in(error):
    """Return what could be printed of an error, the ones that it hides included."""
    chain = [error]
    for link in chain:
        chain += [each for each in (link.__cause__, link.__context__) if each and each not in chain]
    return "".join(repr(link) + "".join(traceback.format_exception(link)) for link in chain)


@pytest.mark.parametrize("name", ["npy", "hdf5-gzip", "blosc2", "zarr-shards"])
def test_no_repr_plan_or_task_shows_a_secret(name, http_server, tmp_path):
    url = signed(http_server.url(write(tmp_path, name)))
    darr = open_array(url, storage_options=OPTIONS)
    planned = take(darr, ROWS, parallelism=2)
    assert_same(planned.compute(), VALUES[ROWS])
    request = http_server.requests[-1]
    assert SECRET in request.query
    assert SECRET in request.headers["X-Token"]
    assert request.headers["Authorization"].startswith("Basic ")
    plan = explain(planned, analyze=True)
    shown = [darr, planned, plan, plan.tasks]
    shown += [dict(darr.dask), dict(planned.dask), darr.dask, darr.dask._repr_html_()]
    assert SECRET not in "".join(repr(each) + str(each) for each in shown)
    assert plan.tasks[0].input_files[0].startswith(http_server.url(name))


@pytest.mark.parametrize("fault", [403, 404, 503, "reset", "cut"])
@pytest.mark.parametrize("name", ["hdf5-scaleoffset", "zarr-library"])
def test_no_error_shows_a_secret(name, fault, http_server, tmp_path):
    url = signed(http_server.url(write(tmp_path, name)))
    darr = open_array(url, storage_options=OPTIONS)
    http_server.fault = lambda request: fault
    for attempt in (take(darr, ROWS).compute, lambda: open_array(url, storage_options=OPTIONS)):
        with pytest.raises(SamplingError, match=http_server.url(name)) as caught:
            attempt()
        assert SECRET not in everything_in(caught.value)


@pytest.mark.parametrize("chain", ["simplecache::", "zip://a::"])
def test_no_error_of_a_chained_url_shows_a_secret(chain, http_server):
    http_server.fault = lambda request: 403
    with pytest.raises(SamplingError, match="403") as caught:
        open_array(chain + signed(http_server.url("a")))
    assert SECRET not in everything_in(caught.value)


class Quoting(fsspec.AbstractFileSystem):
    def __init__(self, **options):
        raise ValueError(f"cannot use {options}, or https://cdn/a?key={SECRET[::-1]}")


def test_an_error_that_quotes_the_options_is_scrubbed():
    fsspec.register_implementation("quoting", Quoting, clobber=True)
    options = {"client_kwargs": {"token": SECRET}, "endpoint_url": "http://127.0.0.1:1"}
    with pytest.raises(OSError, match=r"'\*\*\*'.*127.0.0.1:1.*https://cdn/a\. Check") as caught:
        open_array("quoting://bucket/a", storage_options=options)
    assert SECRET not in everything_in(caught.value)
