"""One small array in the layouts that remote reads treat differently."""

import os

import blosc2
import h5py
import numpy as np
import zarr

from dask_sampling import open_array, take
from tests.arrays import positional

VALUES = positional((8000, 100))
ROWS = [7999, 0, 4100, 4100, -2500, 1200, 2]


def _hdf5(**options):
    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, **options)

    return write


def _npy(path, values):
    with open(path, "wb") as file:
        np.save(file, values)


def _zarr(**options):
    return lambda path, values: zarr.create_array(
        path, data=values, chunks=(1000, 100), overwrite=True, **options
    )


def _blosc2(path, values):
    blosc2.asarray(values, chunks=(1000, 100), urlpath=str(path), mode="w", cparams={"clevel": 0})


WRITERS = {
    "npy": _npy,
    "hdf5": _hdf5(),
    "hdf5-gzip": _hdf5(chunks=(100, 100), compression="gzip", compression_opts=1),
    # h5py decodes this one, and zarr the last.
    "hdf5-scaleoffset": _hdf5(chunks=(1000, 100), scaleoffset=0),
    "blosc2": _blosc2,
    "zarr": _zarr(),
    "zarr-shards": _zarr(shards=(2000, 100)),
    "zarr-library": _zarr(compressors=[zarr.codecs.ZstdCodec(level=1)] * 2),
}
FILES = [name for name in WRITERS if "zarr" not in name]
ZARRS = [name for name in WRITERS if "zarr" in name]


def write(folder, name, values=VALUES):
    """Store an array as ``folder/name``. A file is replaced in one step, as an object is."""
    path = folder / name
    target = path if name in ZARRS else folder / f"{name}.new"
    WRITERS[name](target, values)
    os.replace(target, path)
    return path


def sample(url, options=None, rows=ROWS):
    return take(open_array(url, storage_options=options), rows).compute()
