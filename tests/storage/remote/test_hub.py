"""``hf://`` through huggingface_hub's own file system, against a stand-in for the Hub."""

import json

import numpy as np
import pytest

from dask_sampling import open_array, take
from tests.arrays import assert_same, positional

pytest.importorskip("huggingface_hub")

URL = "hf://datasets/lab/cells/x.npy"
VALUES = positional((40_000, 100), "f4")
ROWS = np.arange(20) * 1999


@pytest.fixture
def hub(http_server, tmp_path):
    """Gives the options that reach the server, and a function that commits a new file."""
    api, files = tmp_path / "api/datasets/lab", tmp_path / "datasets/lab/cells/resolve/main"
    (api / "cells/tree").mkdir(parents=True)
    files.mkdir(parents=True)
    (tmp_path / "repo.json").write_text('{"id": "lab/cells"}')
    there = (302, {"Location": "/repo.json"})
    http_server.redirect = lambda seen: there if seen.path == "api/datasets/lab/cells" else None

    def commit(values, name):
        np.save(files / "x.npy", values)
        entry = {"type": "file", "path": "x.npy", "size": (files / "x.npy").stat().st_size}
        (api / "cells/tree/main").write_text(json.dumps([entry | {"oid": name}]))

    commit(VALUES, "first")
    return {"endpoint": http_server.url().rstrip("/"), "token": False}, commit


def test_a_sample_fetches_about_its_own_bytes(hub, http_server):
    assert_same(take(open_array(URL, storage_options=hub[0]), ROWS).compute(), VALUES[ROWS])
    assert http_server.bytes_sent < 100_000


def test_a_new_commit_is_not_read_with_the_old_layout(hub):
    options, commit = hub
    darr = open_array(URL, storage_options=options)
    assert_same(take(darr, ROWS[:2]).compute(), VALUES[ROWS[:2]])
    commit(np.asfortranarray(-VALUES), "second")
    assert_same(take(darr, [7], parallelism=1).compute(), -VALUES[[7]])
