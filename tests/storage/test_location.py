"""Parsing an address is pure, so it is tested directly wherever opening it would reach a host."""

import re

import numpy as np
import pytest

from dask_sampling import open_array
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


@pytest.mark.parametrize("name", ["my data", "é#?", "100%", "a%20b", "[1]"])
@pytest.mark.parametrize("start", ["file://", "file://localhost", "FILE:", "simplecache::file://"])
def test_a_file_url_is_unquoted(name, start, tmp_path):
    for other, value in [("a b", 0), (name, 1)]:
        np.save(tmp_path / f"{other}.npy", [value])
    url = (tmp_path / f"{name}.npy").as_uri().replace("file://", start)
    assert open_array(url).compute().tolist() == [1]


def test_a_file_url_that_was_never_quoted_names_what_exists(tmp_path):
    (tmp_path / "a%20b").mkdir()
    for given, meant in [("a%20b", "a%20b"), ("c%20d", "c d")]:
        with pytest.raises(FileNotFoundError, match=re.escape(f"{tmp_path}/{meant}/new")):
            open_array(f"file://{tmp_path}/{given}/new")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ada:pw@host:8000/a@b/c.h5?sig=x@y", "https://host:8000/a@b/c.h5"),
        ("https://host:8000/a@b", "https://host:8000/a@b"),
        ("https://host?sig=x@y", "https://host"),
        ("https://token@host/a", "https://host/a"),
        ("https://ada:p@w@host/a", "https://host/a"),
        ("s3://key:se/c?r#et@bucket/a", "s3://bucket/a"),
        ("http://[::1]:8000/a?sig=x", "http://[::1]:8000/a"),
        ("zip://a::simplecache::ftp://ada:pw@host/b?x", "zip://a::simplecache::ftp://host/b"),
    ],
)
def test_a_name_keeps_the_address_and_drops_the_credentials(url, shown):
    assert Location.of(url).name() == shown
