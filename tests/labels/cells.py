"""A small AnnData file in each layout that anndata has written."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import zarr

LAYOUTS = ("current", "linked", "compound")
CATEGORIES = ["T", "Müller", "NA"]
CODES = np.array([0, 1, -1, 0, 2, 0, 0, 1, 0, 0, 2, 0], "int8")
KINDS = [CATEGORIES[code] if code >= 0 else None for code in CODES]
X = np.arange(36, dtype="float32").reshape(12, 3)
CELLS = [f"cell{row}" for row in range(12)]
GENES = ["g0", "g1", "g2"]


def write_cells(path, layout):
    with warnings.catch_warnings(action="ignore"):
        if layout == "current":
            _write_current(path)
        elif path.suffix == ".h5ad":
            with h5py.File(path, "w") as file:
                _write_old(file, layout)
        else:
            _write_old(zarr.open_group(path, mode="w", zarr_format=2), layout)
    return path


def _write_current(path):
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical.from_codes(CODES, CATEGORIES, ordered=True),
            "age": pd.array([None if row == 1 else row for row in range(12)], "Int64"),
            "note": [f"é{row}" for row in range(12)],
        },
        pd.Index(CELLS, name="barcode"),
    )
    cells = anndata.AnnData(scipy.sparse.csr_matrix(X), obs, pd.DataFrame({"n": [1, 2, 3]}, GENES))
    cells.obsm = {"X_pca": X[:, :2], "table": obs[["age"]], "thin": scipy.sparse.csr_matrix(X)}
    cells.layers = {"dense": X * 2, "by_column": scipy.sparse.csc_matrix(X * 3)}
    (cells.write_h5ad if path.suffix == ".h5ad" else cells.write_zarr)(path)


def _write_old(root, layout):
    def put(name, values):
        if isinstance(values, list):
            values = np.array([text.encode() for text in values])
        if isinstance(root, h5py.File):
            text = values.dtype.kind == "S" and layout == "linked"
            return root.create_dataset(
                name, data=values.astype(h5py.string_dtype()) if text else values
            )
        if values.dtype.kind == "S":
            values = np.char.decode(values)
        return root.create_array(name, data=values)

    put("X", X)
    if layout == "compound":
        put(
            "obs", np.array(list(zip(CELLS, CODES, strict=True)), [("index", "S6"), ("kind", "i1")])
        )
        put("var", np.array([(gene,) for gene in GENES], [("index", "S2")]))
        if isinstance(root, h5py.File):  # zarr has no fields with a shape.
            put("obsm", np.array([(row[:2],) for row in X], [("X_pca", "f4", (2,))]))
        put("uns/kind_categories", CATEGORIES)
        return
    put("obsm/X_pca", X[:, :2])
    for table, index, columns in (("obs", CELLS, ["kind"]), ("var", GENES, [])):
        put(f"{table}/_index", index)
        root[table].attrs.update(
            {
                "_index": "_index",
                "column-order": columns,
                "encoding-type": "dataframe",
                "encoding-version": "0.1.0",
            }
        )
    categories = put("obs/__categories/kind", CATEGORIES)
    categories.attrs["ordered"] = True
    link = categories.ref if isinstance(root, h5py.File) else "__categories/kind"
    put("obs/kind", CODES).attrs["categories"] = link
