"""What the containers of saved samples hold, and what they refuse."""

import asyncio
import errno
import json
import os
import time

import h5py
import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore

from dask_sampling import SamplingError, balanced_indices, save_sample
from dask_sampling.write.sinks import SINKS, write_array
from tests.arrays import assert_same, positional
from tests.memory import allocating_under


def save_all(target, values, labels=None):
    labels = np.zeros(len(values), int) if labels is None else labels
    save_sample(target, values, balanced_indices(labels, len(values), rng=0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["f4", "c8", "S3", "U3", "V4", "m8[s]", "i2,S2"])
def test_a_zarr_sample_is_format_2_with_every_chunk_whatever_zarr_is_set_to(tmp_path, dtype):
    values, target = np.zeros((4, 2), dtype), tmp_path / "out.zarr"
    with zarr.config.set({"array.order": "F", "array.write_empty_chunks": False}):
        save_all(target, values)
    described = json.loads((target / ".zmetadata").read_text())["metadata"]["rows/.zarray"]
    assert (described["zarr_format"], described["order"], described["fill_value"]) == (2, "C", None)
    assert (target / "rows" / "0.0").exists()
    assert_same(zarr.open_group(target, mode="r")["rows"][...], values)


def test_a_zarr_sample_is_saved_inside_a_running_event_loop(tmp_path):
    async def as_in_a_notebook():
        save_all(tmp_path / "out.zarr", np.arange(4))

    asyncio.run(as_in_a_notebook())
    assert zarr.open_group(tmp_path / "out.zarr", mode="r")["rows"][...].tolist() == [0, 1, 2, 3]


def test_a_failed_zarr_sample_leaves_nothing_behind(tmp_path, monkeypatch):
    real = LocalStore.set

    async def full_disk(store, key, value):
        if key == "rows/0":
            raise OSError(errno.ENOSPC, "full")
        await asyncio.sleep(0.1 if key == "rows/1" else 0)
        await real(store, key, value)

    monkeypatch.setattr(LocalStore, "set", full_disk)
    with pytest.raises(SamplingError, match="was not saved: No space left"):
        save_all(tmp_path / "out.zarr", positional((300_000,), "f8"))
    time.sleep(0.3)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["/", "x", "a/b"])
def test_zarr_attributes_may_be_numpy_values_and_bytes(tmp_path, name):
    pairs = {
        "scale_factor": (np.float32(0.1), float(np.float32(0.1))),
        "_FillValue": (np.float32("nan"), np.nan),
        "valid_range": (np.array([0, 2**64 - 1], "u8"), [0, 2**64 - 1]),
        "units": (np.bytes_("°C".encode()), "°C"),
        "latin": (b"\xb5m", "\xb5m"),
        "flags": (np.array([b"a", b"bc"]), ["a", "bc"]),
        "ordered": (np.True_, True),
        "long": (np.ones(1, np.longdouble), [1.0]),
        "complex": (np.complex64(1 + 2j), [1.0, 2.0]),
        "day": (np.datetime64("2020-01-02"), "2020-01-02"),
    }
    sink = SINKS[".zarr"](tmp_path / "out.zarr")
    write_array(sink, "x", np.arange(3))
    for key, (given, _) in pairs.items():
        sink.describe(name, {key: given})
    sink.finish()
    root = zarr.open_group(tmp_path / "out.zarr", mode="r")
    found = (root if name == "/" else root[name]).attrs.asdict()
    np.testing.assert_equal(found, {key: stored for key, (_, stored) in pairs.items()})


def texts(count, longest):
    return np.array(["a", "b"] * (count // 2 - 1) + ["a", "x" * longest], object)


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("labels", ".npz"), ("rows", ".npz"), ("field", ".npz"), ("field", ".zarr")],
)
def test_one_long_text_among_many_is_refused_where_all_would_be_padded(tmp_path, kind, suffix):
    text = texts(20_000, 5000)
    values = {"labels": np.arange(20_000), "rows": text, "field": text.astype([("text", object)])}
    labels = text if kind == "labels" else None
    with allocating_under(40e6), pytest.raises(SamplingError, match=r"5,000 characters.*as \.h5"):
        save_all(tmp_path / f"out{suffix}", values[kind], labels)
    assert not os.listdir(tmp_path)
    save_all(tmp_path / "out.h5", values[kind], labels)
    assert (tmp_path / "out.h5").stat().st_size < 3e6
    with h5py.File(tmp_path / "out.h5") as file:
        last = file["labels" if kind == "labels" else "rows"][-1]
    assert (last["text"] if kind == "field" else last) == b"x" * 5000


def test_padding_is_accepted_where_it_is_small_or_the_texts_are_all_long(tmp_path):
    for text in (texts(200, 5000), np.array(["x" * 5000] * 3500, object)):
        save_all(tmp_path / f"{len(text)}.npz", text)
        with np.load(tmp_path / f"{len(text)}.npz") as saved:
            assert saved["rows"].tolist() == text.tolist()
