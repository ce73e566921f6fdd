"""Small sources, and ways to look at and to interrupt a conversion."""

from contextlib import contextmanager
from pathlib import Path

import dask
import h5py
import numpy as np
import pytest
import tensorstore
import zarr
from dask.callbacks import Callback

from tests.arrays import assert_same, positional

VALUES = positional((600, 7), "f4")
SMALL = {"chunks": 10, "shards": 100}


def source_in(folder, values=VALUES, name="in.h5"):
    with h5py.File(folder / name, "w") as file:
        file.create_dataset("x", data=values, chunks=(50, values.shape[1]), compression="gzip")
    return folder / name


@contextmanager
def failing(owner, name, *, after, error=KeyboardInterrupt):
    """Let a function work ``after`` times, and then raise. The body must end with that error."""
    real, calls = getattr(owner, name), []

    def stand_in(*args, **kwargs):
        calls.append(None)
        if len(calls) > after:
            raise error
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(owner, name, stand_in)
        with pytest.raises(error):
            yield


@contextmanager
def interrupted_after(*, tasks):
    """Press Ctrl-C when this many tasks have finished. The body must end with that."""
    finished = []

    def count(*state):
        finished.append(None)
        if len(finished) == tasks:
            raise KeyboardInterrupt

    stopping = Callback(posttask=count)
    with stopping, dask.config.set(scheduler="sync"), pytest.raises(KeyboardInterrupt):
        yield


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def read(store, path="x", **options):
    return np.asarray(zarr.open_array(store, path=path, mode="r", **options)[...])


def read_with_tensorstore(path):
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec).result().read().result()


def assert_nothing_opens(store, **options):
    for path in ("", "x"):
        with pytest.raises(FileNotFoundError):
            zarr.open(store, path=path, mode="r", **options)


def assert_copy_of(node, expected):
    """Compare a Zarr array, or a group of fields, with what h5py read."""
    expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
    if expected.dtype.names:
        found = node if isinstance(node, zarr.Group) else np.asarray(node[...])
        for name in expected.dtype.names:
            if h5py.check_vlen_dtype(expected.dtype[name]) in (None, str, bytes):
                assert_copy_of(found[name], expected[name])
        return
    found = np.asarray(node[...])
    if expected.dtype == object or found.dtype.kind == "T":
        items = [
            item.encode() if isinstance(item, str) else item for item in found.ravel().tolist()
        ]
        assert found.shape == expected.shape
        assert items == expected.ravel().tolist()
    elif expected.dtype.kind == "S" and not expected.ndim:
        assert found.item() == expected.item()
    else:
        assert_same(found, expected.astype(expected.dtype.newbyteorder("<")))
