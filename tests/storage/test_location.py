import pytest

from dask_sampling.storage.location import Location


@pytest.mark.parametrize(
    "url",
    [
        "a.zip",
        "zip://x.npy::a.zip",
        "simplecache::file://{}/a.zip",
        "zip://x::simplecache::{}/a.zip",
    ],
)
def test_a_chain_that_ends_on_this_machine_has_a_local_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    assert Location.of(url.format(tmp_path)).local_path() == str(tmp_path.resolve() / "a.zip")


@pytest.mark.parametrize("url", ["s3://b/a", "zip://x::s3://b/a", "http://[::1]:80/a"])
def test_any_other_url_has_none(url):
    assert Location.of(url).local_path() is None
