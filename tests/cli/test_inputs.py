"""Which files and columns the command line reads, and that it never replaces one."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from dask_sampling import balanced_indices, read_labels


def assert_kept(run, command, path):
    before = Path(path).read_bytes()
    assert "would change the input" in run(f"{command} -o {path} --overwrite", status=1).output
    assert Path(path).read_bytes() == before


def test_labels_behind_a_link_are_not_overwritten(run, data, labels):
    with h5py.File("lab.h5", "w") as other, h5py.File("big.h5", "a") as file:
        other["y"], file["ey"] = labels, h5py.ExternalLink("lab.h5", "y")
    assert_kept(run, "sample big.h5 -d x -c ey", "lab.h5")


@pytest.mark.parametrize("moved", ["layers/raw", "obs/kind/categories", "var/id"])
def test_a_linked_part_of_anndata_is_not_overwritten(run, moved):
    with h5py.File("cells.h5ad", "w") as file, h5py.File("part.h5ad", "w") as other:
        file["X"], file["layers/raw"] = np.eye(4), np.eye(4)
        file["obs/id"], file["var/id"], file["obs/y"] = list("abcd"), list("efgh"), [0, 0, 1, 1]
        file["obs/kind/codes"], file["obs/kind/categories"] = [0, 1, 0, 1], ["B", "T"]
        file["obs"].attrs.update({"_index": "id", "column-order": ["y", "kind"]})
        file["var"].attrs["_index"] = "id"
        file.copy(moved, other, "moved")
        del file[moved]
        file[moved] = h5py.ExternalLink("part.h5ad", "moved")
    assert_kept(run, "sample cells.h5ad -c y", "part.h5ad")


@pytest.mark.parametrize("url", ["zip://x.npy::e.npz", "simplecache::file://{}/e.npz"])
def test_the_file_at_the_end_of_a_chain_is_not_overwritten(run, data, url):
    np.savez("e.npz", x=data)
    assert_kept(run, f"sample {url.format(Path.cwd())} -l big.h5 -c y", "e.npz")


def test_a_sample_is_not_saved_into_a_consolidated_store(run, data):
    zarr.consolidate_metadata(zarr.open_group("s.zarr", zarr_format=2).store)
    assert "consolidated" in run("sample big.h5 -d x -c y -o s.zarr/a.zarr", status=1).output


@pytest.mark.parametrize(
    ("file", "column"),
    [
        *((f"l.{kind}", name) for kind in ("h5", "npz", "parquet") for name in ("0", "2020")),
        ("l.parquet", "-1"),
        ("l.csv", '"0"'),
        ("l.csv", '"2020"'),
        ("l.csv", "1"),
    ],
)
def test_a_number_can_name_a_column(run, data, labels, file, column):
    columns = {"label": np.arange(600) % 2, "0": labels, "2020": labels}
    pd.DataFrame(columns).to_parquet("l.parquet")
    pd.DataFrame(columns).to_csv("l.csv", index=False)
    np.savez("l.npz", **columns)
    with h5py.File("l.h5", "w") as stored:
        stored.update(columns)
    result = run(f"sample big.h5 -d x -l {file} -c {column} -n 50 --seed 3 --dry-run")
    assert str(balanced_indices(labels, 50, rng=3)) in result.output


def test_the_warning_of_a_small_sample_names_options(run, data):
    output = run("sample big.h5 -d x -c y -n 2 --dry-run").output
    assert "-n 2 is less than" in output
    assert "Raise -n, or --exclude some." in output


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_references_are_refused_as_such(run, data, suffix):
    with h5py.File("big.h5", "a") as file:
        file.create_dataset("r", data=[file["x"].ref] * 600, dtype=h5py.ref_dtype)
    assert "HDF5 references" in run(f"sample big.h5 -d r -c y -o o{suffix}", status=1).output


@pytest.mark.parametrize("name", ["storage_options", "overwrite=True", "as dataset"])
def test_a_name_that_reads_like_an_argument_is_shown_as_typed(run, data, name):
    assert f"no dataset {name!r}" in run("info big.h5 -d x -c", name, status=1).stderr


def test_advice_names_arguments_in_python_and_options_in_a_command(run, data):
    with h5py.File("big.h5", "a") as file:
        file["kept as dataset"] = [1]
    with pytest.raises(KeyError, match=r"name one as column, such as .*'kept as dataset'"):
        read_labels("big.h5")
    shown = run("info big.h5 -d x -l big.h5", status=1).stderr
    assert "name one as --column, such as" in shown
    assert "'kept as dataset'" in shown


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("convert big.h5 o.zarr --zarr-format 2 --shards 10", "or pass --zarr-format 3."),
        ("convert big.h5 big.h5", "not even --overwrite allows"),
        (
            "sample big.h5 -d x -c y --per-cluster 2 --strategy greedy --dry-run",
            "--per-cluster sets every cluster's count",
        ),
    ],
)
def test_an_error_names_options(run, data, command, advice):
    assert advice in run(command, status=1).stderr


def test_a_refusing_server_is_answered_with_the_storage_option(run, data, http_server):
    http_server.fault = lambda request: 403
    shown = run("info", http_server.url("big.h5"), status=1).stderr
    assert "Check the credentials in --storage-option or" in shown


def test_streamed_labels_whose_codes_mean_other_things_are_refused(run, monkeypatch):
    monkeypatch.setattr("dask_sampling.opening.labels._MOST_LABELS_HELD", 1)
    for name, meanings in (("1.nc", "oak fir"), ("2.nc", "fir oak")):
        with h5py.File(name, "w") as file:
            file["x"], file["kind"] = np.arange(4), np.arange(4) % 2
            file["kind"].attrs["flag_meanings"] = meanings
    assert "flag_meanings 'oak fir'" in run("sample ?.nc -d x -c kind --dry-run", status=1).stderr
