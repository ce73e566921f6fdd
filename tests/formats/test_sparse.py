"""CSR and CSC groups give SciPy's rows, from one version of the file, and never become dense."""

import pickle
import warnings
import zipfile

import anndata
import dask
import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling import SamplingError, balanced_take, explain, open_array, take, take_points
from tests.arrays import assert_same, positional
from tests.internals import between_sparse_members, shrink_sparse_scans
from tests.matrices import assert_same_matrix, sparse_values, write_sparse

MATRIX = sparse_values((300, 40))
ROWS = [299, 0, 17, 17, 18, -5, 120]


def write_zarr(path, matrix, zarr_format=3, **options):
    attributes = {"h5sparse_format": matrix.format, "h5sparse_shape": list(matrix.shape)}
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group = root.create_group("X", attributes=attributes)
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=getattr(matrix, name), chunks=(700,), **options)


WRITERS = {
    "contiguous": write_sparse,
    "gzip": lambda *args: write_sparse(*args, compression="gzip", shuffle=True, chunks=(64,)),
    "lzf": lambda *args: write_sparse(*args, compression="lzf", chunks=(500,)),
    "blosc": lambda *args: write_sparse(*args, chunks=(500,), **hdf5plugin.Blosc()),
    "zarr2": lambda *args: write_zarr(*args, zarr_format=2),
    "zarr3-shards": lambda *args: write_zarr(*args, shards=(2100,)),
    "scipy": scipy.sparse.save_npz,
    "scipy-stored": lambda *args: scipy.sparse.save_npz(*args, compressed=False),
}


@pytest.fixture
def path(tmp_path):
    write_sparse(tmp_path / "cells.h5", MATRIX)
    return tmp_path / "cells.h5"


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("writer", WRITERS)
def test_rows_columns_points_and_blocks_are_scipys(writer, kind, tmp_path, monkeypatch):
    shrink_sparse_scans(monkeypatch, values=2000, lines=170)
    path, columns = tmp_path / "matrix.npz", [39, 0, 3, 3, 8, 8, 20]
    WRITERS[writer](path, MATRIX.asformat(kind))
    darr = open_array(path)
    assert darr.compute().format == kind
    assert take(darr, ROWS).compute().format == "csr"
    assert_same_matrix(take(darr, ROWS, parallelism=3).compute(), MATRIX[ROWS])
    assert_same_matrix(take(darr, columns, axis=1, parallelism=2).compute(), MATRIX[:, columns])
    assert_same_matrix(open_array(path, chunks=(170, 25)).compute(), MATRIX)
    assert_same(take_points(darr, ROWS, columns).compute(), MATRIX.toarray()[ROWS, columns])


@pytest.mark.parametrize("writer", ["contiguous", "gzip", "lzf", "blosc", "scipy"])
@given(lengths=st.lists(st.integers(0, 300), min_size=1, max_size=12), data=st.data())
def test_rows_of_any_lengths_are_scipys(writer, lengths, data, tmp_path):
    values = positional((len(lengths) + 2, 300), "f4")
    matrix = scipy.sparse.csr_matrix(values * (np.arange(300) < np.c_[[*lengths, 300, 300]]))
    WRITERS[writer](tmp_path / "matrix.npz", matrix)
    rows = data.draw(st.lists(st.integers(0, len(lengths)), min_size=1))
    assert_same_matrix(take(tmp_path / "matrix.npz", rows).compute(), matrix[rows])


def test_a_sample_reads_only_its_rows_bytes(tmp_path):
    matrix = scipy.sparse.csr_matrix(positional((2000, 100), "f4"))
    write_sparse(tmp_path / "cells.h5", matrix)
    plan = explain(take(tmp_path / "cells.h5", [3, 1900]), analyze=True)
    assert sum(task.exec_stats.bytes_read for task in plan.tasks) == 2 * (100 * 8 + 2 * 4)


def test_a_sample_of_many_blocks_and_a_balanced_one_stay_sparse(path):
    rows = np.random.default_rng(0).integers(0, 300, 200)
    with dask.config.set({"array.chunk-size": "8kB"}):
        sample = take(path, rows)
        assert open_array(path).numblocks[0] > 1
    assert sample.numblocks[0] > 1
    assert_same_matrix(sample.compute(), MATRIX[rows])
    rare = np.arange(300) % 100 == 0
    sample = balanced_take(open_array(path), rare, clusters=[True])
    assert_same_matrix(sample.compute(), MATRIX[rare])


def test_unsorted_and_repeated_columns_are_kept(tmp_path):
    arrays = ([1.0, 2.0, 4.0, 8.0], [3, 0, 3, 1], [0, 3, 3, 4])
    matrix = scipy.sparse.csr_matrix(arrays, shape=(3, 5))
    write_sparse(tmp_path / "cells.h5", matrix)
    sample = take(tmp_path / "cells.h5", [2, 1, 0]).compute()
    assert sample.indices.tolist() == [1, 3, 0, 3]
    assert_same_matrix(sample, matrix[[2, 1, 0]])
    assert take_points(tmp_path / "cells.h5", [0, 1], [3, 3]).compute().tolist() == [5, 0]


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (4, 0)])
def test_a_matrix_with_no_values_opens(tmp_path, shape):
    matrix = scipy.sparse.csr_matrix(shape, dtype="f4")
    write_sparse(tmp_path / "cells.h5", matrix)
    darr, rows = open_array(tmp_path / "cells.h5"), [3, 0][: shape[0]]
    assert_same_matrix(darr.compute(), matrix)
    assert_same_matrix(take(darr, rows).compute(), matrix[rows])
    columns = [2][: shape[1]]
    assert_same_matrix(take(darr, columns, axis=1).compute(), matrix[:, columns])


@pytest.mark.parametrize(("gap", "index_type"), [(2**31 + 5, "i8"), (2**31 - 9, "i4")])
def test_rows_beyond_two_billion_values_are_found(tmp_path, gap, index_type):
    with h5py.File(tmp_path / "cells.h5", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (3, 2**32)})
        group["indptr"] = np.array([0, 1, gap, gap + 2], index_type)
        for name, values in {"data": [1.5, 2.5, 3.5], "indices": [7, 2**32 - 1, 4]}.items():
            stored = group.create_dataset(name, (gap + 2,), type(values[0]), chunks=(1000,))
            stored[0], stored[gap:] = values[0], values[1:]
    sample = take(tmp_path / "cells.h5", [2, 0]).compute()
    assert sample.data.tolist() == [2.5, 3.5, 1.5]
    assert sample.indices.tolist() == [2**32 - 1, 4, 7]


@pytest.mark.parametrize(("stored", "given"), [(">f4", "f4"), ("f2", "f4"), ("?", "?")])
def test_types_that_scipy_lacks_are_widened(path, stored, given):
    with h5py.File(path, "a") as file:
        del file["X/data"]
        file["X/data"] = (MATRIX.data % 7).astype(stored)
        file["X"].attrs["encoding-type"] = np.array([b"csr_matrix"])
    expected = (MATRIX.toarray() % 7).astype(given)
    assert_same(take(path, ROWS).compute().toarray(), expected[ROWS])


def test_open_groups_work_even_if_only_this_process_can_read_them(path, cluster):
    for options in ({}, {"driver": "core"}, {"mode": "r+"}):
        with h5py.File(path, **options) as file:
            assert_same_matrix(take(file["X"], ROWS).compute(), MATRIX[ROWS])
    store = zarr.storage.MemoryStore()
    write_zarr(store, MATRIX)
    assert_same_matrix(take(zarr.open_group(store)["X"], ROWS).compute(), MATRIX[ROWS])


def test_a_url_gives_the_same_rows(path, http_server):
    assert_same_matrix(take(http_server.url(path), ROWS).compute(), MATRIX[ROWS])


def test_rows_of_a_csc_matrix_come_with_a_hint_to_convert_it(tmp_path):
    write_sparse(tmp_path / "cells.h5", scipy.sparse.csc_matrix(positional((3000, 100), "f4")))
    assert "tocsr" in repr(explain(take(tmp_path / "cells.h5", [5])))
    assert "tocsr" not in repr(explain(take(tmp_path / "cells.h5", [5], axis=1)))


@pytest.mark.parametrize("writer", ["contiguous", "zarr2", "scipy"])
def test_a_file_replaced_between_its_members_is_read_again_as_a_whole(
    writer, tmp_path, monkeypatch
):
    path, later = tmp_path / "matrix.npz", MATRIX[::-1]
    WRITERS[writer](path, MATRIX)
    sample = take(path, ROWS)
    between_sparse_members(monkeypatch, lambda: WRITERS[writer](path, later))
    assert_same_matrix(sample.compute(), later[ROWS])


def test_a_file_that_became_csc_is_an_error(tmp_path):
    write_sparse(tmp_path / "cells.h5", MATRIX[:40])
    sample = take(tmp_path / "cells.h5", [3])
    write_sparse(tmp_path / "cells.h5", MATRIX[:40].tocsc())
    with pytest.raises(SamplingError, match=r"cells.h5 has changed .* csr to .* csc"):
        sample.compute()


DAMAGE = {
    "index outside its shape": lambda group: group["indices"].write_direct(MATRIX.indices + 1),
    "indptr does not ascend": lambda group: group["indptr"].write_direct(
        MATRIX.indptr[::-1].copy()
    ),
    "does not fit": lambda group: group.attrs.modify("shape", (301, 40)),
    "shape attribute is None": lambda group: group.attrs.pop("shape"),
    "called 'indices'": lambda group: group.move("indices", "other"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_corrupt_matrix_is_an_error_that_names_it(path, message):
    with h5py.File(path, "a") as file:
        DAMAGE[message](file["X"])
    with pytest.raises(SamplingError, match=rf"'X' in .*cells.h5 is a corrupt.*{message}"):
        take(path, np.arange(0, 300, 2)).compute()


def test_a_graph_holds_a_small_address(path):
    pickled = pickle.dumps(take(path, [0, 41]))
    assert len(pickled) < 4000
    assert_same_matrix(pickle.loads(pickled).compute(), MATRIX[[0, 41]])


def sparse_groups(path):
    if path.suffix == ".h5ad":
        root, names = h5py.File(path), []
        root.visit(names.append)
        groups = {name: root[name] for name in names}
    else:
        store = zarr.storage.ZipStore(path, mode="r") if zipfile.is_zipfile(path) else path
        listed = zipfile.ZipFile(path).namelist() if path.is_file() else path.rglob("indptr/*")
        inside = (str(name).removeprefix(f"{path}/") for name in listed)
        names = {name.partition("/indptr/")[0] for name in inside if "/indptr/" in name}
        names = {name for name in names if not name.startswith("__MACOSX")}
        groups = {name: zarr.open_group(store, path=name, mode="r") for name in names}
    marks = ("encoding-type", "h5sparse_format")
    return {
        name: group
        for name, group in groups.items()
        if any(str(group.attrs.get(mark)).startswith(("csr", "csc")) for mark in marks)
    }


def test_the_sparse_matrices_of_the_corpus_are_anndatas(corpus):
    compared = 0
    for path in [*corpus.rglob("*.h5ad"), *corpus.rglob("*.zarr.zip"), *corpus.rglob("10x*.zarr")]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # anndata warns of old files
            for name, group in sparse_groups(path).items():
                expected, darr = (
                    anndata.io.sparse_dataset(group).to_memory(),
                    open_array(path, name),
                )
                rows = np.random.default_rng(0).integers(0, expected.shape[0], 12)
                assert_same_matrix(darr.compute(), expected)
                assert_same_matrix(take(darr, rows).compute(), expected[rows])
                compared += 1
    assert compared >= 10


def test_a_column_that_dask_calls_one_dimensional_gets_a_clear_error(path):
    with pytest.raises(SamplingError, match=r"Keep both"):
        take(open_array(path)[:, 2], [1, 2]).compute()


@pytest.mark.parametrize("rows", [[1, 0], []])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("stored", ["csr", "csc"])
def test_a_sample_declares_the_format_that_it_computes(stored, axis, rows, tmp_path):
    scipy.sparse.save_npz(tmp_path / "m.npz", scipy.sparse.eye(9, 8, format=stored))
    sample = take(open_array(tmp_path / "m.npz"), rows, axis=axis)
    assert sample.compute().format == ("csr", "csc")[axis]
    assert f"{('csr', 'csc')[axis]}_matrix" in repr(sample)
