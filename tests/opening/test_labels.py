import csv
import shutil
import subprocess
import sys

import anndata
import blosc2
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from dask_sampling import SamplingError, balanced_indices, balanced_take, open_array, read_labels
from tests.arrays import assert_same
from tests.labels.cells import KINDS, LAYOUTS, write_cells

LABELS = np.array([3, -1, 3, 70000, 2], "int32")
RECORDS = np.array([(b"a", 1.5, 7), ("é".encode(), 2.5, 8)], "S2,f4,i2")


@pytest.fixture
def store(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["group/labels"] = LABELS
        file["text"] = ["é", "NA", ""]
        file["fixed"] = RECORDS["f0"]
        file["latin"] = np.array([b"\xe9", b"a"])
        file["group/table"] = RECORDS
        file["matrix"] = np.arange(6).reshape(3, 2)
        file["scalar"] = 1
        file["odd[name]"] = [1, 2]
    return tmp_path / "all.h5"


def test_the_only_array_of_any_format_needs_no_name(tmp_path):
    np.save(tmp_path / "a.npy", LABELS)
    np.savez(tmp_path / "a.npz", y=LABELS)
    np.savez_compressed(tmp_path / "b.npz", y=LABELS)
    zarr.create_array(tmp_path / "a.zarr", data=LABELS, chunks=(2,))
    blosc2.asarray(LABELS, urlpath=str(tmp_path / "a.b2nd"))
    pq.write_table(pa.table({"y": LABELS}), tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["deep/y"] = LABELS
    for path in tmp_path.iterdir():
        assert_same(read_labels(path), LABELS)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("/group/labels", LABELS.tolist()),
        ("text", ["é", "NA", ""]),
        ("fixed", ["a", "é"]),
        ("latin", [b"\xe9", b"a"]),
        ("group/table[f0]", ["a", "é"]),
        ("group/table['f2']", [7, 8]),
        ("group/table/f2", [7, 8]),
        ("group/table", RECORDS.tolist()),
        ("matrix[-1]", [1, 3, 5]),
        ("odd[name]", [1, 2]),
    ],
)
def test_datasets_and_fields_are_found_by_path(store, column, labels):
    assert read_labels(store, column).tolist() == labels
    with h5py.File(store) as file:
        assert read_labels(file, column).tolist() == labels


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("labels", "'group/labels'"),
        (None, "name one as column"),
        ("group", "is a group"),
        ("group/table[f9]", "no column 'f9'.*'f0'"),
        ("matrix[2]", "none at position 2"),
        ("scalar", "no rows"),
        (["text", "fixed"], "differ in length"),
        (["text", "matrix"], "several values"),
    ],
)
def test_a_wrong_name_says_what_there_is(store, column, message):
    with pytest.raises(SamplingError, match=message):
        read_labels(store, column)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read_labels(tmp_path / "absent.csv")


def test_open_arrays_are_read(store, tmp_path):
    with h5py.File(store) as file:
        assert_same(read_labels(file["group/labels"]), LABELS)
        assert_same(read_labels(file["group/table"], "f2"), RECORDS["f2"])
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    assert_same(read_labels(group.create_array("y", data=LABELS)), LABELS)
    assert_same(read_labels(group, "y"), LABELS)
    assert_same(read_labels(blosc2.asarray(LABELS)), LABELS)


def test_a_field_of_a_large_table_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sampling.tables.column._PIECE_BYTES", 100)
    table = np.zeros(1001, [("x", "f8"), ("y", ">i4")])
    table["y"] = np.arange(1001)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("table", data=table, chunks=(30,))
    assert_same(read_labels(tmp_path / "a.h5", "y"), table["y"])


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_obs_column_is_decoded_in_every_layout(tmp_path, layout, suffix):
    path = write_cells(tmp_path / f"cells{suffix}", layout)
    for column in ("kind", " Kind", "obs/kind", "obs[kind]"):
        assert read_labels(path, column).tolist() == KINDS
    with pytest.raises(KeyError, match=r"no column 'kinds'. It has 'kind'"):
        read_labels(path, "kinds")


@pytest.mark.parametrize("folder", [".", "cells.zarr"])
def test_a_zipped_store_is_read_with_or_without_its_folder(tmp_path, folder):
    path = write_cells(tmp_path / "cells.zarr", "current")
    zipped = shutil.make_archive(tmp_path / "a", "zip", path if folder == "." else tmp_path, folder)
    assert read_labels(zipped, "kind").tolist() == KINDS


def test_a_masked_value_is_missing_and_not_its_placeholder(tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    assert read_labels(path, "age").tolist()[:3] == [0, None, 2]
    with h5py.File(path) as file:
        assert read_labels(file["obs"], "kind").tolist() == KINDS
        assert read_labels(file["obs/kind"]).tolist() == KINDS


def test_a_code_without_a_category_is_an_error(tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    with h5py.File(path, "r+") as file:
        file["obs/kind/codes"][0] = 3
    with pytest.raises(SamplingError, match="codes do not fit its 3 categories"):
        read_labels(path, "kind")


def test_parquet_columns_keep_their_values_and_gaps(tmp_path):
    columns = {"text": ["NA", None, "b"], "id": [2**60 + 1, None, 1], "flag": [True, False, None]}
    frame = pd.DataFrame(columns, [5, 3, 4], dtype=object)
    frame["kind"] = pd.Categorical(["z", "a", None], ["z", "unused", "a"])
    frame.to_parquet(tmp_path / "a", row_group_size=2)
    for name, labels in columns.items():
        assert read_labels(tmp_path / "a", name.upper()).tolist() == labels
    assert read_labels(tmp_path / "a", -1).tolist() == ["z", "a", None]
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-20])
    with pytest.raises(SamplingError, match="cut cannot be read as Parquet"):
        read_labels(tmp_path / "cut", "id")


def test_a_list_of_columns_gives_a_frame_that_can_be_drawn_from(tmp_path):
    (tmp_path / "a.csv").write_text("site,x,Kind\n1,0,a\n1,0,b\n2,0,a\n2,0,a\n")
    frame = read_labels(tmp_path / "a.csv", ["kind", 0])
    assert frame.to_dict("list") == {"kind": ["a", "b", "a", "a"], "site": [1, 1, 2, 2]}
    assert balanced_indices(frame).sizes.tolist() == [1, 2, 1]


def test_a_glob_lines_up_with_the_same_glob_of_data(tmp_path):
    for part in (10, 2, 1):
        np.save(tmp_path / f"part{part}.npy", np.full(part, part))
        (tmp_path / f"part{part}.csv").write_text("y\n" + f"{part}\n" * part)
    data = open_array(tmp_path / "part*.npy").compute()
    assert_same(read_labels(tmp_path / "part*.csv", "y"), data)
    mixed = [tmp_path / "part10.csv", tmp_path / "part1.npy"]
    assert read_labels(mixed).tolist() == [10] * 10 + [1]


def test_files_are_typed_together(tmp_path):
    for name, text in {"a": "y\n7\n", "b": "y\n007\n", "c": "x,y\n1,\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert read_labels(tmp_path / "*.csv", "y").tolist() == ["7", "007", None]
    np.save(tmp_path / "d.npy", [7])
    with pytest.raises(SamplingError, match=r"b\.csv are text.*d\.npy are numbers"):
        read_labels([tmp_path / "b.csv", tmp_path / "d.npy"])


@pytest.fixture
def label_files(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["kind", *(kind or "" for kind in KINDS)]), "utf-8")
    pq.write_table(pa.table({"kind": KINDS}), tmp_path / "a.parquet")
    written = [write_cells(tmp_path / name, "current") for name in ("a.h5ad", "a.zarr")]
    return [tmp_path / "a.csv", tmp_path / "a.parquet", *written]


def test_urls_are_read_through_passing_failures(label_files, http_server):
    http_server.fault = lambda request: 503 if request.number % 4 == 1 else None
    for path in label_files:
        assert read_labels(http_server.url(path), "kind").tolist() == KINDS


def test_a_message_shows_no_secret_of_a_url(label_files, http_server):
    for path in label_files[:3]:
        with pytest.raises(KeyError, match="no column") as refusal:
            read_labels(f"{http_server.url(path)}?token=hunter2", "absent")
        assert "hunter2" not in str(refusal.value)


def test_an_object_store_is_read_with_its_options(label_files, s3):
    urls = [s3.upload(path) for path in label_files[:3]]
    assert read_labels(urls, "kind", storage_options=s3.options).tolist() == KINDS * 3


def test_no_extra_is_needed_but_for_parquet_and_lists(tmp_path):
    write_cells(tmp_path / "cells.h5ad", "current")
    (tmp_path / "a.csv").write_text("y\n1\n")
    pq.write_table(pa.table({"y": [1]}), tmp_path / "a.parquet")
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["pandas", "pyarrow", "anndata", "scipy"]))
        from dask_sampling import read_labels
        for call in [("cells.h5ad", "kind"), ("a.csv",), ("a.parquet",), ("a.csv", ["y"])]:
            try:
                print(read_labels(*call)[0])
            except ImportError as error:
                print(str(error).split()[-1])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().split() == [
        KINDS[0], "1", "'dask-sampling[arrow]'", "'dask-sampling[pandas]'",
    ], done.stderr  # fmt: skip


def by_its_own_library(path, dataset):
    name, _, field = dataset.rstrip("]").partition("[")
    if path.suffix == ".npz":
        with np.load(path) as file:
            return file[name]
    if path.suffix == ".b2nd":
        return blosc2.open(str(path), mode="r")[:]
    if path.suffix == ".zip":
        with zarr.storage.ZipStore(path, mode="r") as zipped:
            return zarr.open_array(zipped, path=name, mode="r")[:]
    with h5py.File(path) as file:
        return file[name][field] if field else file[name][:]


def test_every_labelled_pair_of_real_files_samples_correctly(corpus):
    with (corpus / "LABELLED.tsv").open() as listing:
        pairs = list(csv.DictReader(listing, delimiter="\t"))
    assert pairs
    for pair in pairs:
        data = corpus / pair["data_file"], pair["data_dataset"].strip("-")
        stored = corpus / pair["labels_file"], pair["labels_dataset"].strip("-")
        labels = read_labels(stored[0], stored[1] or None)
        selection = balanced_indices(labels, 25, rng=0)
        found = [len(labels), len(selection.sizes), min(selection.sizes), max(selection.sizes)]
        assert found == [int(pair[key]) for key in list(pair)[-4:]], pair
        # Each label stands for one stored code, and each code for one label.
        codes = by_its_own_library(*stored)
        assert len(set(zip(codes, labels, strict=True))) == len(set(codes)) == found[1], pair
        sample = balanced_take(open_array(data[0], data[1] or None), labels, 25, rng=0)
        assert_same(sample.compute(), by_its_own_library(*data)[selection.indices])


@pytest.mark.filterwarnings("ignore")
def test_real_obs_columns_equal_what_anndata_reads(corpus):
    for path in sorted(corpus.rglob("*.h5ad")):
        obs = anndata.read_h5ad(path).obs
        zipped = path.with_suffix(".zarr.zip")
        for name, column in obs.items():
            expected = column.astype(object).where(column.notna(), None).tolist()
            found = [
                None if label != label else label for label in read_labels(path, name).tolist()
            ]
            assert found == expected, (path, name)
            if zipped.exists() and name in ("bulk_labels", "IntNA", "obs_cat"):
                assert read_labels(zipped, name).tolist() == expected, (zipped, name)


@pytest.mark.parametrize("index", [["cell"], ["cell", "batch"]])
def test_only_a_name_reaches_the_index_of_a_parquet_file(tmp_path, index):
    frame = pd.DataFrame({"cell": ["c1", "c2"], "batch": [1, 2], "kind": ["B", "T"]})
    frame[[*index, "kind"]].set_index(index).to_parquet(path := tmp_path / "cells.parquet")
    assert read_labels(path).tolist() == read_labels(path, -1).tolist() == ["B", "T"]
    assert read_labels(path, "cell").tolist() == ["c1", "c2"]
