"""Nothing is lost: refusing, replacing, resuming and verifying."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import h5py
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback

from dask_sampling import SamplingError, hdf5_to_zarr, open_array, take
from dask_sampling.convert.workspace import Workspace
from dask_sampling.write import zarr_chunks
from tests.arrays import assert_same, positional
from tests.convert.stores import (
    SMALL,
    VALUES,
    assert_nothing_opens,
    interrupted_after,
    read,
    read_with_tensorstore,
    snapshot,
    source_in,
)


@pytest.fixture
def interrupted(source, target, six_tasks):
    """A target of which four shards in six have been written."""
    with interrupted_after(tasks=4):
        hdf5_to_zarr(source, target, **SMALL)
    return sorted(target.glob("x/c/*/0"))


def test_a_store_is_replaced_only_with_overwrite(source, target, tmp_path):
    zarr.open_group(target, zarr_format=2).create_array("old", data=VALUES)
    before, original = snapshot(target), source.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        hdf5_to_zarr(source, target)
    assert snapshot(target) == before
    (tmp_path / "link").symlink_to(target)
    hdf5_to_zarr(source, tmp_path / "link", overwrite=True)
    assert sorted(os.listdir(target)) == ["x", "zarr.json"]
    assert sorted(os.listdir(tmp_path)) == ["in.h5", "link", "out.zarr"]
    assert source.read_bytes() == original


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["in.h5", "notes.txt", "photos", ".", "store", "blocked"])
def test_nothing_but_a_store_is_ever_replaced(tmp_path, name, overwrite):
    for store in ("store", "blocked", "blocked.converting"):
        zarr.open_group(tmp_path / store)
    source = source_in(tmp_path, name="store/in.h5" if name == "store" else "in.h5")
    (tmp_path / "photos").mkdir()
    for path in ("notes.txt", "photos/cat.jpg"):
        (tmp_path / path).write_text("precious")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        hdf5_to_zarr(source, tmp_path / name, overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_an_empty_folder_and_missing_parents_are_fine(source, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("empty", "a/b/c.zarr"):
        hdf5_to_zarr(source, tmp_path / name)
        assert_same(read(tmp_path / name), VALUES)


@pytest.mark.parametrize("verify", [False, True])
def test_the_same_call_resumes_and_rewrites_nothing(source, target, interrupted, verify):
    assert_nothing_opens(target)
    with pytest.raises(SamplingError):
        open_array(target, "x")
    written = {path: path.stat() for path in interrupted}
    report = hdf5_to_zarr(source, target, verify=verify, **SMALL)
    assert len(written) == 4
    assert report.resumed_bytes == sum(status.st_size for status in written.values())
    assert all(path.stat().st_ino == status.st_ino for path, status in written.items())
    hdf5_to_zarr(source, target.with_name("direct"), **SMALL)
    assert snapshot(target) == snapshot(target.with_name("direct"))


@pytest.mark.parametrize("damage", ["deleted", "cut", "swapped"])
def test_resuming_repairs_shards_damaged_meanwhile(source, target, interrupted, damage):
    shard = interrupted[1]
    content = shard.read_bytes()
    shard.unlink()
    if damage != "deleted":
        shard.write_bytes(content[:9] if damage == "cut" else content[:40] + b"junk" + content[44:])
    hdf5_to_zarr(source, target, verify=damage == "swapped", **SMALL)
    assert_same(read(target), VALUES)


@pytest.mark.parametrize("change", ["source", "options"])
def test_after_a_change_it_starts_again_only_with_overwrite(source, target, interrupted, change):
    options, expected = {"zarr_format": 2}, VALUES
    if change == "source":
        options, expected = SMALL, VALUES * 0
        source_in(source.parent, expected)
    with pytest.raises(FileExistsError, match=r"have changed.*overwrite"):
        hdf5_to_zarr(source, target, **options)
    assert not hdf5_to_zarr(source, target, overwrite=True, **options).resumed_bytes
    assert_same(read(target), expected)
    assert not (target / "x/c").exists()


def test_a_source_that_changes_midway_gives_no_store(source, target, six_tasks):
    def edit(*state):
        with h5py.File(source, "r+") as file:
            file["x"][:] += 1

    editing = Callback(posttask=edit)
    with editing, dask.config.set(scheduler="sync"), pytest.raises(OSError, match="changed while"):
        hdf5_to_zarr(source, target, **SMALL)
    assert_nothing_opens(target)


@pytest.mark.parametrize("replacing", [False, True])
def test_an_interruption_at_any_step_loses_nothing(source, tmp_path, zarr_format, replacing):
    """Each change to the file system is, in turn, the last one before the process stops."""
    old, target = tmp_path / "old", tmp_path / "run/out.zarr"
    zarr.open_group(old).create_array("x", data=-VALUES)
    options = {"overwrite": replacing, "zarr_format": zarr_format, "verify": False}
    for allowed in itertools.count():
        shutil.rmtree(target.parent, ignore_errors=True)
        if replacing:
            shutil.copytree(old, target)
        with stopping_after(allowed) as steps, contextlib.suppress(KeyboardInterrupt):
            hdf5_to_zarr(source, target, **options)
        if len(steps) <= allowed:
            break
        if replacing:
            wholes = [target, target.with_name("out.zarr.converting")]
            assert (abs(read(next(filter(os.path.exists, wholes)))) == VALUES).all()
        else:
            with contextlib.suppress(FileNotFoundError):
                assert_same(read(target), VALUES)
        hdf5_to_zarr(source, target, **options)
        assert_same(read(target), VALUES)
        assert os.listdir(target.parent) == ["out.zarr"]
        assert not (target / ".unfinished").exists()
    assert allowed >= 8


@contextlib.contextmanager
def stopping_after(allowed):
    steps = []

    def counted(real):
        def step(*args, **kwargs):
            steps.append(real)
            if len(steps) > allowed:
                raise KeyboardInterrupt
            return real(*args, **kwargs)

        return step

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        for owner, name in [(os, "replace"), (os, "unlink"), (shutil, "rmtree")]:
            patch.setattr(owner, name, counted(getattr(owner, name)))
        yield steps


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_disk_that_refuses_more_leaves_the_old_store_and_resumes(source, target):
    import resource

    zarr.open_group(target).create_array("x", data=-VALUES)
    before, limits = snapshot(target), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SamplingError, match=r"cannot be written.*resumes"):
            hdf5_to_zarr(source, target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(target) == before
    hdf5_to_zarr(source, target, overwrite=True)
    assert_same(read(target), VALUES)


# Each shard is slowed, so that the signal is sure to arrive in the middle.
SLOW_CONVERSION = """
import os, signal, sys, time, dask
from dask_sampling import hdf5_to_zarr
from dask_sampling.convert import tasks
signal.signal(signal.SIGINT, signal.default_int_handler)
move = os.replace
os.replace = lambda *args: time.sleep(0.1) or move(*args)
tasks._MOST_PARTS_IN_TASK = 1
dask.config.set({"array.chunk-size": 2800, "num_workers": 2})
hdf5_to_zarr(*sys.argv[1:], chunks=10, shards=100)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "query_planning"), [("SIGKILL", False), ("SIGINT", True)])
def test_a_process_that_is_stopped_midway_is_resumed(
    tmp_path, target, six_tasks, name, query_planning
):
    expected = positional((6000, 7), "f4")
    source = source_in(tmp_path, expected)
    command = [sys.executable, "-c", SLOW_CONVERSION, source, target]
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": str(query_planning)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        while not list(target.glob(".unfinished/*/*.json")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(getattr(signal, name))
    assert process.returncode == -getattr(signal, name)
    assert_nothing_opens(target)
    report = hdf5_to_zarr(source, target, **SMALL)
    assert 0 < report.resumed_bytes < report.target_bytes
    assert_same(read_with_tensorstore(target / "x"), expected)
    assert sorted(os.listdir(target)) == ["x", "zarr.json"]


FAULTS = {
    "index": ("_shard_index", lambda real: lambda data, slots, n: real(data, slots[::-1], n)),
    "checksum": ("_shard_index", lambda real: lambda *args: real(*args)[:-4] + bytes(4)),
    "dropped chunk": ("_not_all_fill", lambda real: lambda *args: real(*args)[1:]),
    "one value": ("_one_chunk_a_row", lambda real: lambda *a: real(*a) + (real(*a) == 2222)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verifying_catches_a_fault_in_the_writer(source, target, monkeypatch, fault):
    name, broken = FAULTS[fault]
    monkeypatch.setattr(zarr_chunks, name, broken(getattr(zarr_chunks, name)))
    with pytest.raises(SamplingError, match=r"does not read back|checksum"):
        hdf5_to_zarr(source, target, **SMALL)
    assert_nothing_opens(target)
    monkeypatch.undo()
    hdf5_to_zarr(source, target, **SMALL)
    assert_same(read(target), VALUES)


def test_a_corrupt_chunk_of_the_source_is_an_error_not_a_gap(source, target):
    with h5py.File(source, "r+") as file:
        file["x"].id.write_direct_chunk((300, 0), b"not deflate")
    with pytest.raises(SamplingError, match=r"in\.h5"):
        hdf5_to_zarr(source, target)
    assert_nothing_opens(target)


def test_a_source_behind_a_chained_url_is_not_replaced(source, target):
    hdf5_to_zarr(source, target)
    shutil.copy(source, target / "src.h5")
    before = snapshot(target)
    with pytest.raises(SamplingError, match="holds, the source"):
        hdf5_to_zarr(f"simplecache::file://{target}/src.h5", target, overwrite=True)
    assert snapshot(target) == before


@pytest.mark.parametrize("member", ["x", "new", "group/new"])
def test_a_consolidated_store_is_not_converted_into(source, target, zarr_format, member):
    hdf5_to_zarr(source, target, zarr_format=zarr_format)
    zarr.open_group(target / "group", zarr_format=zarr_format)
    before = snapshot(target)
    with pytest.raises(SamplingError, match="consolidated metadata would no longer match"):
        hdf5_to_zarr(source, target / member, dataset="x", overwrite=True)
    assert snapshot(target) == before


def test_a_group_that_is_not_consolidated_takes_a_new_member(source, target):
    group = zarr.open_group(target)
    hdf5_to_zarr(source, target / "new", dataset="x")
    assert_same(group["new"][...], VALUES)


@pytest.mark.parametrize("signature", [b"SNOD", b"HEAP", b"TREE", b"GCOL"])
@pytest.mark.parametrize("where", ["root", "group"])
def test_a_damaged_listing_or_attribute_is_an_error(tmp_path, target, signature, where):
    path = tmp_path / "damaged.h5"
    with h5py.File(path, "w") as file:
        group = file if where == "root" else file.create_group("g")
        group["x"] = [1, 2]
        group.attrs["units"] = "mV"
    path.write_bytes(b"????".join(path.read_bytes().rsplit(signature, 1)))
    with pytest.raises(SamplingError, match=r"damaged\.h5"):
        hdf5_to_zarr(path, target)
    assert not target.exists()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("damaged", ["g/x", "g"])
def test_a_damaged_header_is_an_error_not_a_skip(tmp_path, target, libver, damaged):
    path = tmp_path / "damaged.h5"
    with h5py.File(path, "w", libver=libver) as file:
        file["g/x"], file["sound"], file["links/soft"] = (
            VALUES,
            VALUES,
            h5py.SoftLink(f"/{damaged}"),
        )
        address = h5py.h5o.get_info(file[damaged].id).addr
    with path.open("r+b") as stream:
        stream.seek(address)
        stream.write(b"?")
    for dataset in (None, "links"):
        with pytest.raises(SamplingError, match=r"damaged\.h5.* may be damaged.* dataset"):
            hdf5_to_zarr(path, target, dataset=dataset)
    assert not target.exists()
    hdf5_to_zarr(path, target, dataset="sound")
    assert_same(read(target, ""), VALUES)


@pytest.mark.parametrize("dtype", ["i4", h5py.string_dtype()], ids=["numbers", "text"])
@pytest.mark.parametrize("fault", ["lost", "cut", "another's"])
def test_each_of_many_tiny_arrays_is_verified(tmp_path, target, monkeypatch, dtype, fault):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for number, name in enumerate("abc", 1):
            file[name] = np.array([number if dtype == "i4" else name] * 2, dtype)
    write = Workspace.write

    def faulty(self, contents):
        contents = dict(contents)
        if (own := contents.pop("c/c/0", None)) and fault != "lost":
            contents["c/c/0"] = own[:-1] if fault == "cut" else contents["b/c/0"]
        write(self, contents)

    monkeypatch.setattr(Workspace, "write", faulty)
    with pytest.raises(SamplingError, match=r"does not read back|corrupt"):
        hdf5_to_zarr(tmp_path / "in.h5", target, compressors="gzip")


def test_a_linked_file_of_tiny_arrays_is_never_replaced(source, target):
    hdf5_to_zarr(source, target)
    with h5py.File(target / "linked.h5", "w") as linked, h5py.File(source, "r+") as file:
        linked["tiny"], file["link"] = 1, h5py.ExternalLink(linked.filename, "tiny")
    with pytest.raises(SamplingError, match="holds, the source"):
        hdf5_to_zarr(source, target, overwrite=True)


@pytest.mark.parametrize("options", [{}, {"layout": "keep", "compressors": None}])
def test_a_flipped_bit_in_a_store_is_an_error(source, target, options):
    hdf5_to_zarr(source, target, **options)
    chunk = min(filter(Path.is_file, (target / "x/c").rglob("*")))
    stored = bytearray(chunk.read_bytes())
    stored[100] ^= 1
    chunk.write_bytes(stored)
    with pytest.raises(SamplingError, match="checksum"):
        take(open_array(target, "x"), [0]).compute()


def test_every_file_is_synced_before_the_store_counts_as_finished(source, target, monkeypatch):
    synced, fsync = {}, os.fsync

    def record(descriptor):
        state = (target / "zarr.json").exists(), (target / ".unfinished").exists()
        synced.setdefault(os.fstat(descriptor).st_ino, state)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    hdf5_to_zarr(source, target)
    for path in (target.parent, target, *target.rglob("*")):
        opens, is_unfinished = synced[path.stat().st_ino]
        assert is_unfinished
        assert path.name == "zarr.json" or not opens
