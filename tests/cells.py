"""An AnnData with every kind of part, and an exact comparison of two."""

from collections.abc import Mapping

import anndata
import numpy as np
import pandas as pd
import scipy.sparse

from tests.arrays import assert_same, positional
from tests.matrices import sparse_values

CONCAT = {"merge": "same", "uns_merge": "same", "pairwise": True}


def full_cells(count=12, genes="abcde", prefix="c", layout="csr", kinds=("T10", "T9", "B")):
    """Values that belong to genes follow their names, so that files agree on them."""
    order = np.array([ord(gene) - ord("a") for gene in genes])
    counts = sparse_values((count, 26))[:, order] * (ord(prefix) - 96)
    rows = np.arange(count)
    obs = {
        "kind": pd.Categorical.from_codes(rows % 4 - 1, kinds),
        "stage": pd.Categorical.from_codes(rows // 5 % 2, ["late", "early"], ordered=True),
        "dose": pd.Categorical(rows % 3 * 10),
        "age": pd.array([None if row == 1 else row for row in rows], "Int64"),
        "is_old": rows > 5,
        "note": [f"é{prefix}{row}" for row in rows],
    }
    index = pd.Index([f"{prefix}{row}" for row in rows], name="barcode")
    var = pd.DataFrame({"id": [f"ENS{gene}" for gene in genes], "rank": order}, list(genes))
    cells = anndata.AnnData(
        counts.toarray() if layout == "dense" else counts.asformat(layout),
        pd.DataFrame(obs, index),
        var,
        layers={"dense": counts.toarray().astype("i4"), "by_gene": (counts * 2).tocsc()},
        obsm={"pca": positional((count, 3), "f4"), "table": pd.DataFrame({"n": rows}, index)},
        obsp={"near": sparse_values((count, count))},
        varm={"loadings": np.outer(order, [1.0, 2.0])},
        varp={"links": np.add.outer(order * 100, order)},
        uns={
            "kind_colors": np.array(["red", "green", "blue"], object),
            "log1p": {"base": None},
            "params": {"k": 15, "method": "umap", "of": prefix, "on": True, "none": {}},
            "ranks": np.array([("a", 1.5)], [("name", object), ("score", "f4")]),
            "table": pd.DataFrame({"p": [0.5, np.nan]}, ["x", "y"]),
            "graph": scipy.sparse.eye(3, format="csr"),
        },
    )
    everything = pd.DataFrame(index=[*genes, "z"])
    cells.raw = anndata.AnnData(scipy.sparse.hstack([counts, counts[:, :1]], "csr"), var=everything)
    return cells


def assert_same_cells(found, expected, *, formats=True):
    """Compare all but the record of the draw. A saved matrix is CSR, whatever it was."""
    for part in ("X", "obs", "var", "layers", "obsm", "obsp", "varm", "varp"):
        _assert_same_part(getattr(found, part), getattr(expected, part), formats)
    uns = {key: value for key, value in found.uns.items() if key != "dask_sampling"}
    _assert_same_part(uns, expected.uns, formats)
    assert (found.raw is None) == (expected.raw is None)
    for part in ("X", "var", "varm") if expected.raw is not None else ():
        _assert_same_part(getattr(found.raw, part), getattr(expected.raw, part), formats)


def _assert_same_part(found, expected, formats):
    if isinstance(expected, pd.DataFrame):
        exact = {"check_exact": True, "check_index_type": False, "check_column_type": False}
        pd.testing.assert_frame_equal(found, expected, **exact)
    elif isinstance(expected, Mapping):
        assert set(found) == set(expected)
        for key in expected:
            _assert_same_part(found[key], expected[key], formats)
    elif scipy.sparse.issparse(expected):
        assert found.format == expected.format or not formats
        assert_same(found.toarray(), expected.toarray())
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        pd.testing.assert_extension_array_equal(found, expected)
    elif expected is None or isinstance(expected, str):
        assert isinstance(found, str | None)
        assert found == expected
    elif (expected := np.asarray(expected)).dtype.names:
        assert found.dtype.names == expected.dtype.names
        for name in expected.dtype.names:
            _assert_same_part(found[name], expected[name], formats)
    elif expected.dtype.kind in "OTU":
        assert found.tolist() == expected.tolist()
    else:
        assert_same(np.asarray(found), expected)
