"""Every array of the corpus that its own library reads gives that library's rows."""

import csv
import os
import warnings
import zipfile
from pathlib import Path, PurePosixPath

import blosc2
import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import zarr

from dask_sampling import SamplingError, open_array, take
from tests.arrays import assert_same

# zarr reads this one as zeros, as it does not find the chunks.
NESTED_LEGACY = "zarr-developers+zarr-python/fixture/nested_legacy"


def corpus_files():
    folder = os.environ.get("DASK_SAMPLING_CORPUS")
    if not folder:
        return ["none"]
    with open(Path(folder, "SOURCES.tsv"), encoding="utf-8") as table:
        names = [row["file"] for row in csv.DictReader(table, delimiter="\t")]
    return [name for name in names if name != NESTED_LEGACY]


def zarr_paths(members):
    documents = map(PurePosixPath, members)
    folders = {str(each.parent) for each in documents if each.name in ("zarr.json", ".zarray")}
    return sorted("" if folder == "." else folder for folder in folders)


def openers(path):
    """Return, by dataset name, a function that opens it with the format's own library."""
    if path.is_dir():
        names = zarr_paths(each.relative_to(path) for each in path.rglob("*"))
        return {
            name: lambda name=name: zarr.open_array(path, path=name, mode="r") for name in names
        }
    if path.suffix == ".zip":
        store = zarr.storage.ZipStore(path, mode="r")
        names = zarr_paths(zipfile.ZipFile(path).namelist())
        return {
            name: lambda name=name: zarr.open_array(store, path=name, mode="r") for name in names
        }
    if path.suffix == ".npz":
        return {name: lambda name=name: np.load(path)[name] for name in np.load(path).files}
    if path.suffix == ".npy":
        return {"": lambda: np.load(path)}
    if path.suffix.startswith(".b2"):
        return {"": lambda: blosc2.open(str(path), mode="r")}
    try:
        file, names = h5py.File(path), []
    except OSError:
        return {"": lambda: h5py.File(path)}
    file.id.links.visit(lambda name: names.append(name.decode()))
    names = [name for name in names if not isinstance(file.get(name), h5py.Group | h5py.Datatype)]
    return {name: lambda name=name: file[name] for name in names} or {"": lambda: file[()]}


def oracle(opener):
    """Return some rows and their values, or ``None`` if the library has no rows to give."""
    try:
        array = opener()
        length = array.shape[0]
        rows = np.random.default_rng(length).integers(0, length, 12).tolist() if length else []
        rows += [length - 1, 0] * bool(length)
        if length * np.prod(array.shape[1:]) < 10**6:
            whole = array[...]
            return rows, whole[rows], whole
        return rows, np.concatenate([array[row : row + 1] for row in rows], dtype=array.dtype), None
    except Exception:
        return None


@pytest.mark.parametrize("name", corpus_files())
def test_rows_equal_the_librarys_and_the_rest_is_refused(corpus, name):
    path = corpus / name
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zarr warns of codecs outside its specification
        for dataset, opener in (openers(path) or {"": None}).items():
            found = oracle(opener)
            if found is None:
                if not (path.is_dir() or path.suffix == ".zip") or not is_group(path, dataset):
                    with pytest.raises(SamplingError, match=path.name):
                        take(open_array(path, dataset), [0]).compute()
                continue
            rows, expected, whole = found
            darr = open_array(path, dataset)
            assert_same(take(darr, rows).compute(scheduler="sync"), expected)
            if whole is not None:
                assert_same(darr.compute(scheduler="sync"), whole)


def is_group(path, dataset):
    store = path if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    try:
        zarr.open_group(store, path=dataset, mode="r", use_consolidated=False)
    except Exception:
        return False
    return True


def test_an_old_nested_store_gives_its_values_and_not_zeros(corpus):
    expected = zarr.open_array(corpus / NESTED_LEGACY.removesuffix("_legacy"), mode="r")[...]
    assert expected.all()
    assert_same(take(corpus / NESTED_LEGACY, [1, 0]).compute(), expected[[1, 0]])
