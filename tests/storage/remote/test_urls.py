"""URLs and answers as the HTTP specification defines them."""

import tarfile
import time
import zipfile
from email.utils import formatdate

import aiohttp
import pytest

from dask_sampling import open_array, take
from tests.arrays import assert_same
from tests.servers import serve_http
from tests.stores import ROWS, VALUES, sample, write

SIGNED = "sig=a%2Fb%2fc%3D%7E~+%2B&when=2026-01-01T00%3A00:00Z&flag&empty=&%41=%40@&a[0]=b|c"


@pytest.fixture
def other_server(tmp_path):
    with serve_http(tmp_path) as server:
        yield server


def move(server, to="/", status=301, **headers):
    """Redirect ``/old/PATH`` to ``to`` + ``PATH``."""

    def redirect(seen):
        moved = seen.path.startswith("old/")
        return (status, {"Location": to + seen.target[5:], **headers}) if moved else None

    server.redirect = redirect


@pytest.mark.parametrize("name", ["npy", "hdf5-gzip", "zarr-shards"])
def test_a_server_may_send_the_beginning_of_each_range(name, http_server, tmp_path):
    http_server.longest = 20 if name == "zarr-shards" else 30_001
    values = VALUES[:600] // 50_000 if name == "zarr-shards" else VALUES[:600]
    assert_same(open_array(http_server.url(write(tmp_path, name, values))).compute(), values)


@pytest.mark.parametrize("then", ["cut", "whole", "whole and cut"])
def test_the_rest_of_a_range_may_fail_or_come_as_the_whole_file(then, http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "npy")))

    def second_differs(seen):
        http_server.ranges = seen.number != 2 or "whole" not in then
        return "cut" if seen.number == 2 and "cut" in then else None

    http_server.reset_counts()
    http_server.longest, http_server.fault = 1_000_001, second_differs
    assert_same(darr.compute(), VALUES)


def test_a_dated_retry_after_is_waited_for_before_a_shard_is_asked_again(http_server, tmp_path):
    darr, times = open_array(http_server.url(write(tmp_path, "zarr-shards"))), []
    until = int(time.time() + 0.3) + 1
    http_server.retry_after = formatdate(until, usegmt=True)
    http_server.fault = lambda seen: times.append(time.time()) or (429 if len(times) == 1 else None)
    assert_same(take(darr, [5]).compute(), VALUES[[5]])
    assert times[1] >= until


@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://npy::"])
def test_a_signed_url_is_sent_as_it_is_given(chain, http_server, tmp_path):
    with zipfile.ZipFile(tmp_path / "a=~:b", "w") as archive:
        archive.write(write(tmp_path, "npy"), "npy" if "zip" in chain else "x.npy")
    target = f"/a%3d%7E%3Ab?{SIGNED}"
    assert_same(sample(f"{chain}{http_server.url()[:-1]}{target}"), VALUES[ROWS])
    assert {seen.target for seen in http_server.requests} == {target}


def test_every_key_of_a_store_has_its_signature(http_server, tmp_path):
    assert_same(sample(f"{http_server.url(write(tmp_path, 'zarr'))}?{SIGNED}"), VALUES[ROWS])
    assert {seen.query for seen in http_server.requests} == {SIGNED}


@pytest.mark.parametrize("path", ["é 100%", "%C3%A9 100%25#part", "absent/../é 100%"])
def test_what_no_url_may_hold_is_escaped(path, http_server, tmp_path):
    write(tmp_path, "npy").rename(tmp_path / "é 100%")
    assert_same(sample(http_server.url() + path), VALUES[ROWS])
    assert {seen.target for seen in http_server.requests} == {"/%C3%A9%20100%25"}


@pytest.mark.parametrize("status", [301, 302])
def test_a_redirect_is_followed_as_it_is_given(status, http_server, tmp_path):
    write(tmp_path, "npy").rename(tmp_path / "a b")
    there = (status, {"Location": f"/a b?{SIGNED}"})
    http_server.redirect = lambda seen: there if seen.path == "old" else None
    assert_same(sample(http_server.url("old")), VALUES[ROWS])
    assert {seen.target for seen in http_server.requests} == {"/old", f"/a%20b?{SIGNED}"}


@pytest.mark.parametrize(("name", "status"), [("npy", 301), ("zarr-shards", 307)])
def test_credentials_follow_a_redirect_within_their_origin(name, status, http_server, tmp_path):
    write(tmp_path, name)
    move(http_server, status=status)
    url = http_server.url(f"old/{name}").replace("//", "//ada:hunter2@")
    darr = open_array(url, storage_options={"headers": {"X-Key": "hunter2"}})
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS])
    assert all({"Authorization", "X-Key"} <= set(seen.headers) for seen in http_server.requests)


SECRETS = {"headers": {"Authorization": "Bearer a", "X-API-Key": "b"}, "cookies": {"key": "c"}}


async def own_session(**settings):
    return aiohttp.ClientSession(headers=SECRETS["headers"], **settings)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("chain", ["", "simplecache::", "tar://npy::"])
@pytest.mark.parametrize(
    "options",
    [
        lambda: SECRETS,
        lambda: {"client_kwargs": SECRETS},
        lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("ada", "hunter2")}},
        lambda: {"get_client": own_session},
        dict,
    ],
    ids=["request", "session", "password", "own session", "url"],
)
def test_no_credentials_follow_a_redirect_to_another_origin(
    options, chain, http_server, other_server, tmp_path
):
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(write(tmp_path, "npy"), "npy")
    move(http_server, other_server.url(), status=302)
    url, options = http_server.url("old/tar" if "tar" in chain else "old/npy"), options()
    url = url if options else url.replace("//", "//ada:hunter2@")
    darr = open_array(chain + url, storage_options={"http": options})
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS])
    assert all("Authorization" in seen.headers for seen in http_server.requests)
    sent = {name for seen in other_server.requests for name in seen.headers}
    assert sent - {"Range"} == {"Host", "Accept", "Accept-Encoding", "User-Agent"}


def test_a_store_that_moves_again_gives_no_fill_values(http_server, tmp_path):
    write(tmp_path, "zarr")
    move(http_server)
    darr = open_array(http_server.url("old/zarr"))
    (tmp_path / "new").mkdir()
    (tmp_path / "zarr").rename(tmp_path / "new/zarr")
    move(http_server, "/new/")
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS])
