import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

from dask_sampling import SamplingError, balanced_indices, read_labels, subset
from dask_sampling.cli.main import cli
from tests.arrays import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = pd.DataFrame(
    {"row": range(24), "kind": ["T", "T cell", "Föhre", "T"] * 6, "year": [9, 10, 10] * 8}
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "table"


@pytest.mark.parametrize("by", [None, ["kind"], ["year", "kind"]])
def test_a_folder_has_the_rows_that_dask_gives(folder, by):
    dd.from_pandas(FRAME, npartitions=12).to_parquet(folder, partition_on=by)
    (folder / "_SUCCESS").touch()
    (folder / ".part.0.parquet.crc").write_bytes(b"crc")
    (folder / "README.md").write_text("Trees")
    expected = FRAME.loc[dd.read_parquet(folder).compute()["row"]]
    assert read_labels(folder, list(FRAME)).to_dict("list") == expected.to_dict("list")
    assert read_labels(folder, -1).tolist() == expected[by[-1] if by else "year"].tolist()


def test_a_folder_that_pandas_partitioned_has_the_rows_that_pandas_gives(folder):
    FRAME.replace("T", "a/b=c").to_parquet(folder, partition_cols=["kind"])
    assert read_labels(folder, "Kind").tolist() == pd.read_parquet(folder)["kind"].tolist()


def test_a_partition_without_a_value_is_missing(folder):
    pd.DataFrame({"x": [1, 2], "y": pd.array([7, None])}).to_parquet(folder, partition_cols=["y"])
    assert read_labels(folder, "y").tolist() == [7, None]


def test_a_position_means_the_same_column_in_every_part(folder):
    folder.mkdir()
    FRAME[:5].to_parquet(folder / "000000_0")
    FRAME[5:][["year", "kind", "row"]].to_parquet(folder / "000001_0")
    assert_same(read_labels(folder, 0), np.arange(24))


@pytest.mark.parametrize(
    ("name", "message"),
    [("part.1.parquet", "part.1.parquet cannot be read"), ("_delta_log", "deleted rows")],
)
def test_a_folder_whose_rows_are_in_doubt_is_refused(folder, name, message):
    dd.from_pandas(FRAME, npartitions=3).to_parquet(folder)
    (folder / name).write_bytes(b"")
    with pytest.raises(SamplingError, match=message):
        read_labels(folder, "kind")


def test_a_folder_of_zarr_arrays_stays_a_group(folder):
    zarr.create_array(folder / "y", data=np.arange(3))
    FRAME.to_parquet(folder / "notes.parquet")
    assert read_labels(folder, "y").tolist() == [0, 1, 2]


def test_a_folder_is_read_from_an_object_store(folder, s3):
    FRAME.to_parquet(folder, partition_cols=["kind"])
    found = read_labels(s3.upload(folder), "kind", storage_options=s3.options)
    assert found.tolist() == pd.read_parquet(folder)["kind"].tolist()


def test_the_command_line_takes_a_folder(folder, tmp_path):
    dd.from_pandas(FRAME, npartitions=3).to_parquet(folder)
    np.save(data := tmp_path / "rows.npy", np.arange(24))
    words = ["sample", data, "-l", folder, "-c", 1, "-n", 6, "--seed", 0, "-o", tmp_path / "a.npz"]
    assert CliRunner().invoke(cli, list(map(str, words))).exit_code == 0
    with np.load(tmp_path / "a.npz") as saved:
        assert_same(saved["indices"], balanced_indices(FRAME["kind"], 6, rng=0).indices)


@pytest.mark.parametrize(
    "labels",
    [
        pd.array([1, 2, 2]),
        pd.array([2**60, 2**60 + 1, None]),
        pd.array(["b", "a", None], "string"),
        pd.Categorical(["b", "a", None], ["b", "unused", "a"]),
        np.array([1.5, 1.5, 2]),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_a_column_of_a_dask_frame_draws_as_it_does_in_memory(folder, labels):
    frame = pd.DataFrame({"y": labels.take([0, 1, 1, 2] * 15), "other": 1.0})
    dd.from_pandas(frame, npartitions=3).to_parquet(folder)
    found, expected = (
        balanced_indices(table["y"], 9, exclude=[None], rng=0)
        for table in (dd.read_parquet(folder), frame)
    )
    assert_same(found.indices, expected.indices)
    assert found.labels.tolist() == expected.labels.tolist()


def test_a_glob_over_a_hive_folder_keeps_its_partition_columns(tmp_path):
    table = pd.DataFrame({"year": [2023, 2024, 2024], "n": [0, 1, 2]})
    table.to_parquet(tmp_path / "t", partition_cols=["year"])
    assert read_labels(tmp_path / "t/*/*.parquet", "year").tolist() == [2023, 2024, 2024]


def test_a_folder_in_the_order_of_pandas_is_not_paired_with_that_of_dask(tmp_path):
    for part in range(12):
        pd.DataFrame({"kind": [part] * 2}).to_parquet(tmp_path / f"part.{part}.parquet")
    chosen = balanced_indices(read_labels(tmp_path, "kind"), clusters=[2])
    with pytest.raises(SamplingError, match="different values of 'kind'"):
        subset({"t": pd.read_parquet(tmp_path)}, chosen)
