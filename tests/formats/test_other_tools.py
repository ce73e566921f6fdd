"""Matrices as other tools write them, and files that are joined by what they say of themselves."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_sampling import SamplingError, explain, open_array, read_labels, take, take_points
from tests.arrays import assert_same, positional
from tests.matrices import assert_same_matrix, sparse_values

# The last column is empty, so only a declared shape can give the width.
COUNTS = scipy.sparse.hstack([sparse_values((9, 4)), np.zeros((9, 1), "f4")], "csr")
ROWS = [7, 0, 3, 7]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(file, path, matrix=COUNTS):
    for name in ("data", "indices", "indptr"):
        file[f"{path}/{name}"] = getattr(matrix, name)
    return file[path]


def cell_ranger(file, matrix, genes):
    put(file, "matrix", matrix)["shape"] = matrix.shape[::-1]
    file["matrix/features/id"] = np.array(genes, "S")
    return "matrix"


def old_cell_ranger(file, matrix, genes):
    put(file, "GRCh38", matrix)["shape"] = matrix.shape[::-1]
    file["GRCh38/genes"] = np.array(genes, "S")
    return "GRCh38"


def seurat(file, matrix, genes):
    put(file, "assays/RNA/counts", matrix).attrs["dims"] = np.array(matrix.shape[::-1], "f8")
    file["assays/RNA/features"] = genes
    return "assays/RNA/counts"


def biom(file, matrix, genes):
    file.attrs["shape"] = matrix.shape[::-1]
    put(file, "sample/matrix", matrix)
    file["observation/ids"] = genes
    return "sample/matrix"


def h5ad(file, matrix, genes):
    anndata.io.write_elem(file, "/", anndata.AnnData(matrix, var=pd.DataFrame(index=genes)))


def dense_layer(file, matrix, genes):
    cells = anndata.AnnData(var=pd.DataFrame(index=genes), layers={"counts": matrix.toarray()})
    anndata.io.write_elem(file, "/", cells)
    return "layers/counts"


def raw(file, matrix, genes):
    cells = anndata.AnnData(matrix[:, :1], raw={"X": matrix, "var": pd.DataFrame(index=genes)})
    anndata.io.write_elem(file, "/", cells)
    return "raw/X"


def mudata(file, matrix, genes):
    file.attrs["encoding-type"] = "MuData"
    cells = anndata.AnnData(matrix, var=pd.DataFrame(index=genes))
    anndata.io.write_elem(file.create_group("mod"), "rna", cells)
    return "mod/rna"


def write(path, tool, genes="abcde", order=slice(None)):
    with h5py.File(path, "w") as file:
        return tool(file, COUNTS[:, order], np.array(list(genes))[order].tolist())


def dense(values):
    return values.toarray() if scipy.sparse.issparse(values) else values


@pytest.mark.parametrize(
    "tool", [cell_ranger, old_cell_ranger, seurat, biom, h5ad, dense_layer, raw, mudata]
)
def test_a_tools_matrix_has_a_row_a_cell_and_joins_by_the_names_of_its_genes(tool):
    name = write("1.h5", tool)
    write("2.h5", tool, order=[2, 0, 4, 1, 3])
    assert_same(dense(take(open_array("1.h5", name), ROWS).compute()), COUNTS[ROWS].toarray())
    joined, expected = open_array("?.h5", name), np.tile(COUNTS.toarray(), (2, 1))
    sample = take(joined, [16, 0, 12, 16])
    assert explain(sample).path == "direct"
    assert_same(dense(sample.compute()), expected[[16, 0, 12, 16]])
    assert_same(dense(joined.compute()), expected)
    assert_same(dense(take(joined, [3, 0], axis=1).compute()), expected[:, [3, 0]])
    assert_same(take_points(joined, [16, 3], [2, 1]).compute(), expected[[16, 3], [2, 1]])


@pytest.mark.parametrize("tool", [cell_ranger, h5ad, mudata])
def test_the_matrix_of_a_file_needs_no_name(tool):
    write("1.h5", tool)
    assert_same_matrix(take("1.h5", ROWS).compute(), COUNTS[ROWS])


def test_a_real_cell_ranger_file_is_as_scanpy_reads_it(corpus):
    import scanpy

    path = corpus / "scverse+scanpy" / "filtered_feature_bc_matrix.h5"
    expected = scanpy.read_10x_h5(path).X.astype("i4")
    assert_same_matrix(open_array(path).compute(), expected)


def test_three_bare_arrays_are_a_matrix_and_stay_arrays():
    np.savez("x.npz", data=COUNTS.data, indices=COUNTS.indices, indptr=COUNTS.indptr)
    assert_same_matrix(take("x.npz", ROWS).compute(), COUNTS[ROWS][:, :4])
    assert_same(open_array(["x.npz", "x.npz"], "data").compute(), np.tile(COUNTS.data, 2))


def test_a_declared_shape_must_fit_the_lines():
    with h5py.File("1.h5", "w") as file:
        put(file, "matrix")["shape"] = [5, 8]
    with pytest.raises(SamplingError, match="corrupt sparse matrix"):
        open_array("1.h5")


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_matrix", "coo_matrix", "csr_array"])
def test_a_matrix_in_memory_is_taken(kind):
    matrix = getattr(scipy.sparse, kind)(COUNTS)
    rows = take(matrix, ROWS).compute()
    assert isinstance(rows, scipy.sparse.sparray) == kind.endswith("array")
    assert_same_matrix(rows, COUNTS[ROWS])
    assert_same_matrix(take(matrix, []).compute(), COUNTS[:0])
    assert_same_matrix(take(matrix, [3, 1], axis=1).compute(), COUNTS[:, [3, 1]])
    assert_same_matrix(open_array(matrix, chunks=(4, 3)).compute(), COUNTS)
    assert_same(take_points(matrix, [7, 3], [2, 1]).compute(), COUNTS.toarray()[[7, 3], [2, 1]])


@pytest.mark.parametrize("backed", [None, "r"])
def test_an_anndata_object_stands_for_x(backed):
    write("1.h5ad", h5ad)
    assert_same_matrix(take(anndata.read_h5ad("1.h5ad", backed), ROWS).compute(), COUNTS[ROWS])


def test_open_handles_join_by_their_genes_too():
    write("1.h5", h5ad)
    write("2.h5", h5ad, order=[2, 0, 4, 1, 3])
    with h5py.File("1.h5") as one, h5py.File("2.h5") as two:
        assert_same_matrix(take([one["X"], two], [7, 16]).compute(), COUNTS[[7, 7]])


@pytest.mark.filterwarnings("ignore:Variable names")
@pytest.mark.parametrize(
    ("first", "second"), [("abcde", "bcdef"), ("abcde", "abcd"), ("aabcd", "abacd")]
)
def test_genes_that_cannot_line_up_are_refused(first, second):
    write("1.h5", h5ad, first)
    write("2.h5", h5ad, second, slice(len(second)))
    with pytest.raises(SamplingError, match=r"differ in their genes.*join="):
        open_array("?.h5")


@pytest.mark.parametrize("renamed", ["ABCDE", "abXde"])
def test_genes_of_other_names_are_refused(renamed):
    write("1.h5", h5ad)
    write("2.h5", h5ad, renamed)
    with pytest.raises(SamplingError, match="differ in their genes"):
        open_array("?.h5")


def save_cube(path, store, *, y=(0.1, 0.2), band=("r", "g"), dims=None, units="K", **packing):
    values = positional((3, 2, 2), "f8") % 100
    cube = xr.DataArray(values, dims=dims or ("time", "y", "band"), attrs={"units": units})
    cube = cube.assign_coords(time=np.arange(3) + int(path), y=list(y), band=list(band))
    encoding = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1} | packing}
    with warnings.catch_warnings(action="ignore"):
        if store == "netcdf":
            cube.to_dataset(name="t").to_netcdf(path, engine="h5netcdf", encoding=encoding)
            with h5py.File(path) as file:
                return file["t"][...]
        cube.to_dataset(name="t").to_zarr(path, zarr_format=store, encoding=encoding)
        return zarr.open_array(f"{path}/t")[...]


@pytest.mark.parametrize("store", ["netcdf", 2, 3])
def test_files_that_disagree_are_refused(store):
    save_cube("0", store)
    differences = {
        "scale_factor 0.5, but .* 0.25": {"scale_factor": 0.25},
        "add_offset unset": {"add_offset": 3.0},
        "units 'K'": {"units": "degC"},
        "coordinates of 'y'": {"y": (0.2, 0.1)},
        "coordinates of 'band'": {"band": ("g", "r")},
        "_FillValue -1": {"_FillValue": -9},
    }
    for number, (words, change) in enumerate(differences.items(), 1):
        save_cube(str(number), store, **change)
        with pytest.raises(SamplingError, match=words):
            open_array(["0", "0", str(number)], "t")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("store", ["netcdf", 2, 3])
def test_files_that_agree_are_joined_in_silence(store):
    first = save_cube("0", store)
    other = save_cube("1", store, y=np.array([0.1, 0.2], "f4"))
    assert_same(open_array("?", "t").compute(), np.concatenate([first, other]))


def test_swapped_dimensions_and_other_enumerations_are_refused():
    save_cube("0", "netcdf", band=(1, 2))
    save_cube("1", "netcdf", band=(1, 2), dims=("time", "band", "y"))
    with pytest.raises(SamplingError, match="dimension 1 'y'"):
        open_array("?", "t")
    for name, codes in (("a.h5", {"oak": 0, "fir": 1}), ("b.h5", {"fir": 0, "oak": 1})):
        with h5py.File(name, "w") as file:
            file["kind"] = np.array([0, 1], h5py.enum_dtype(codes))
    for read in (open_array, read_labels):
        with pytest.raises(SamplingError, match="enumeration"):
            read("?.h5")


def test_codes_of_other_categories_are_refused_and_their_labels_are_joined():
    for name, kinds in (("1.h5ad", ["B", "T"]), ("2.h5ad", ["NK", "T"])):
        obs = {"kind": pd.Categorical(kinds)}
        anndata.AnnData(np.eye(2), obs).write_h5ad(name)
    for read in (open_array, read_labels):
        with pytest.raises(SamplingError, match="categories 'B', 'T'"):
            read("?.h5ad", "obs/kind/codes")
    assert read_labels("?.h5ad", "kind").tolist() == ["B", "T", "NK", "T"]


@pytest.mark.parametrize("layout", [{}, {"chunks": (30,), "compression": "gzip"}])
def test_scattered_strings_are_those_of_h5py_even_where_none_was_written(layout):
    with h5py.File("x.h5", "w") as file:
        names = file.create_dataset("x", (500,), h5py.string_dtype(), **layout)
        names[:300] = [f"{row}é" * (row % 7) for row in range(300)]
        expected = names[...]
    rows = [499, 0, 103, 104, 103, 299]
    assert take("x.h5", rows).compute().tolist() == expected[rows].tolist()
