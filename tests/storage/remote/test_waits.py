"""How long a request that has failed waits before it is sent again."""

import asyncio
import time
from email.utils import formatdate

import pytest
from fsspec.asyn import get_loop

from dask_sampling import open_array
from tests.servers import serve_http
from tests.stores import VALUES, write


@pytest.fixture
def server(tmp_path):
    """A server of one array. Unlike ``http_server``, it leaves the waits as long as they are."""
    write(tmp_path, "npy", VALUES[:5])
    with serve_http(tmp_path) as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The seconds that requests ask to sleep for, which then pass at once."""
    asked, sleep = [], asyncio.sleep

    async def skip(seconds, *arguments):
        if seconds and asyncio.get_running_loop() is get_loop():
            asked.append(seconds)
            seconds = 0
        return await sleep(seconds, *arguments)

    monkeypatch.setattr(asyncio, "sleep", skip)
    return asked


def open_after_one_refusal(server):
    server.fault = lambda request: 429 if request.number == 1 else None
    open_array(server.url("npy"))


def test_waits_grow(server, waits):
    server.fault = lambda request: 503 if request.number <= 6 else None
    open_array(server.url("npy"))
    assert len(waits) == 6
    assert waits == sorted(waits)
    assert waits[-1] > 50 * waits[0]


@pytest.mark.parametrize(
    ("retry_after", "date", "seconds"),
    [
        ("2", None, 2),
        ("86400", None, 30),
        ("soon", None, 0),
        ("Wed, 21 Oct 2015 07:28:09 GMT", "Wed, 21 Oct 2015 07:28:00 GMT", 9),
        ("Wednesday, 21-Oct-15 07:28:09 GMT", "Wed Oct 21 07:28:00 2015", 9),
    ],
)
def test_retry_after_is_seconds_or_a_date_on_the_clock_of_the_server(
    retry_after, date, seconds, server, waits
):
    server.retry_after, server.date = retry_after, lambda: date
    open_after_one_refusal(server)
    (wait,) = waits
    assert seconds <= wait < seconds + 0.1


@pytest.mark.parametrize(
    ("ahead", "date", "least", "most"), [(20, None, 15, 25), (-20, "unknown", 0, 0.1)]
)
def test_a_date_is_on_this_clock_if_the_server_tells_no_time(
    ahead, date, least, most, server, waits
):
    server.retry_after, server.date = formatdate(time.time() + ahead, usegmt=True), lambda: date
    open_after_one_refusal(server)
    (wait,) = waits
    assert least <= wait < most
