"""What ``info`` says that sharing chunks would save."""

import json

import h5py
import numpy as np
import pytest

from dask_sampling import balanced_indices
from dask_sampling.cli import info

LABELS = np.random.default_rng(0).integers(50, size=200_000)


@pytest.fixture(autouse=True)
def wide(tmp_path):
    with h5py.File(tmp_path / "wide.h5", "w") as file:
        file.create_dataset("x", (len(LABELS), 100), "f4", chunks=(100, 50), compression="gzip")
        file.create_dataset("plain", (len(LABELS), 100), "f4")[0] = 1
        file["mixed"], file["sorted"] = LABELS, np.sort(LABELS)
        file["gaps"] = np.where(LABELS == 0, np.nan, LABELS)
        file["missing"] = np.full(len(LABELS), np.nan)


def sharing(run, options):
    return json.loads(run(f"info wide.h5 --json {options}").stdout)["sharing"]


def test_with_labels_it_counts_the_chunks_of_both_draws(run):
    ordinary, shared = (
        len(set(balanced_indices(LABELS, 500, rng=0, share_chunks=each).indices // 100))
        for each in (None, 100)
    )
    expected = {"chunk_rows": 100, "ordinary_chunks": ordinary, "shared_chunks": shared}
    assert sharing(run, "-d x -c mixed -n 500") == expected
    text = run("info wide.h5 -d x -c mixed -n 500").stdout
    assert f"{ordinary} chunks of 100 rows, and with --share-chunks {shared}\n" in text


def test_without_labels_or_with_too_many_it_gives_no_figure(run, monkeypatch):
    assert sharing(run, "-d x")["shared_chunks"] is None
    assert "name the labels" in run("info wide.h5 -d x").stdout
    monkeypatch.setattr(info, "_MOST_DRAWN_FROM", 1000)
    assert sharing(run, "-d x -c mixed")["shared_chunks"] is None
    assert "name the labels" not in run("info wide.h5 -d x -c mixed").stdout


@pytest.mark.parametrize(
    "options",
    [
        "-d plain",
        "-d plain -c mixed",
        "-d x -c sorted",
        "-d x -c missing",
        "-d x -n 1",
        "-d x -n 50000",
    ],
)
def test_it_is_silent_where_sharing_saves_little(run, options):
    assert sharing(run, options) is None
    assert "share-chunks" not in run(f"info wide.h5 {options}").stdout


def test_the_trial_draws_do_not_warn(run):
    result = run("info wide.h5 -d x -c gaps")
    assert "--share-chunks" in result.stdout
    assert not result.stderr
