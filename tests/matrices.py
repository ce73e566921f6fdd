"""Sparse matrices whose values tell their position, stored as AnnData stores them."""

import h5py
import numpy as np
import scipy.sparse

from tests.arrays import assert_same, positional


def sparse_values(shape, dtype="f4"):
    """Return a CSR matrix with empty, short and full rows."""
    rng = np.random.default_rng(0)
    density = rng.choice([0, 0.1, 0.5, 1], (shape[0], 1))
    return scipy.sparse.csr_matrix(positional(shape, dtype) * (rng.random(shape) < density))


def write_sparse(path, matrix, **options):
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        for name in ("data", "indices", "indptr"):
            growing = {"maxshape": (None,)} if options else {}
            group.create_dataset(name, data=getattr(matrix, name), **options, **growing)


def assert_same_matrix(actual, expected):
    assert scipy.sparse.issparse(actual)
    assert_same(actual.toarray(), expected.toarray())
