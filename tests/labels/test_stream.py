import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from pkgutil import resolve_name

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    open_array,
)
from dask_sampling.labels import blocks as label_blocks
from tests.internals import shrink_label_blocks
from tests.memory import allocating_under

LABELS = np.random.default_rng(0).geometric(0.4, 3000)


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Stream everything, seven rows at a time."""
    monkeypatch.setattr(label_blocks, "BLOCK_ROWS", 7)
    monkeypatch.setattr(label_blocks, "_MOST_KEPT", 0)


@pytest.mark.filterwarnings("ignore:The ")
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(2, 6)), min_size=1, max_size=3))
def test_any_shape_and_chunking_gives_the_rows_of_the_flat_labels(tmp_path, axes):
    shape, chunks = zip(*((length, min(chunk, length)) for length, chunk in axes), strict=True)
    labels = LABELS[: np.prod(shape)].reshape(shape)
    where = LABELS[-labels.size :].reshape(shape) < 4
    expected = balanced_indices(labels.ravel(), per_cluster=3, where=where.ravel(), rng=1)
    with h5py.File(tmp_path / "labels.h5", "w") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_blocks, "BLOCK_ROWS", 7)
        patch.setattr(label_blocks, "_MOST_KEPT", 0)
        stored = file.create_dataset("labels", data=labels, chunks=chunks)
        mask = file.create_dataset("where", data=where)
        for held, held_mask in [
            (np.asfortranarray(labels), mask),
            (stored, da.from_array(where, chunks=5)),
            (da.from_array(labels, chunks=chunks), mask),
        ]:
            selection = balanced_indices(held, per_cluster=3, where=held_mask, rng=1)
            assert np.array_equal(selection, expected)
            assert np.array_equal(labels[selection.coords], expected.labels)
            assert np.array_equal(
                Strata(held, where=held_mask).draw(per_cluster=3, rng=1), expected
            )


@pytest.mark.parametrize("dtype", ["i8", "f4", "U2", "O"])
def test_clusters_that_appear_block_by_block_are_merged(request, dtype):
    labels = np.sort(LABELS).astype(dtype)
    expected = balanced_indices(labels, 100, rng=1)
    request.getfixturevalue("tiny_blocks")
    selection = balanced_indices(labels, 100, rng=1)
    assert np.array_equal(selection, expected)
    np.testing.assert_array_equal(selection.clusters, expected.clusters, strict=True)


def test_memory_is_bounded_by_the_block_not_the_labels(tmp_path):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        labels = file.create_dataset("labels", (30_000_000,), "i4", chunks=(100_000,))
        labels[29_999_990:] = 7
        with allocating_under(20_000_000):
            selection = balanced_indices(labels, 100, rng=0)
    assert selection.indices[-10:].tolist() == list(range(29_999_990, 30_000_000))


def test_each_stored_chunk_is_read_once_a_pass(tiny_blocks):
    reads = []

    class Store(zarr.storage.MemoryStore):
        async def get(self, key, *args, **kwargs):
            reads.append(key)
            return await super().get(key, *args, **kwargs)

    labels = zarr.create_array(Store(), data=LABELS.reshape(50, 60), chunks=(25, 20))
    reads.clear()
    balanced_indices(labels, 100, rng=0)
    assert np.unique(reads, return_counts=True)[1].tolist() == [2] * 6


@pytest.mark.parametrize("use", [balanced_indices, Strata])
def test_labels_that_change_between_the_passes_are_an_error(use):
    passes = iter(range(9))
    labels = da.zeros(9).map_blocks(lambda block: block + next(passes), meta=np.empty(0))
    with pytest.raises(SamplingError, match="changed between"):
        use(labels)


def test_the_shape_of_dask_labels_is_known_without_computing(no_compute):
    with no_compute(), pytest.raises(SamplingError, match=r"labels have shape \(4, 5\)"):
        balanced_take(np.zeros((4, 6)), da.zeros((4, 5)), axis=(0, 1))


def test_dask_labels_are_counted_and_drawn_on_the_workers(cluster, tmp_path):
    client_process = os.getpid()

    def on_a_worker(block):
        assert os.getpid() != client_process
        return block

    labels = da.from_array(LABELS, chunks=170).map_blocks(on_a_worker, meta=LABELS[:0])
    where = np.arange(3000) % 4 > 0
    expected = balanced_indices(LABELS, 100, where=where, rng=2)
    with h5py.File(tmp_path / "where.h5", "w") as file:
        mask = file.create_dataset("where", data=where)
        assert np.array_equal(balanced_indices(labels, 100, where=mask, rng=2), expected)
    assert np.array_equal(Strata(labels, where=da.from_array(where)).draw(100, rng=2), expected)
    assert np.array_equal(balanced_split(labels, {"a": 100}, where=where, rng=2)["a"], expected)


def test_dask_labels_work_with_query_planning_on():
    script = """
        import dask.array as da, numpy as np
        from dask_sampling import balanced_indices

        assert da.array_expr_enabled()
        labels = np.arange(1000) % 7
        lazy = da.from_array(labels, chunks=300)
        expected = balanced_indices(labels, 20, where=labels > 1, rng=0)
        for held in (labels, lazy + 0):
            assert np.array_equal(balanced_indices(held, 20, where=lazy > 1, rng=0), expected)
    """
    environment = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)


def test_persisted_labels_and_a_mask_made_from_them_work_on_a_cluster(cluster):
    labels = da.from_array(LABELS, chunks=1000).persist()
    expected = balanced_indices(LABELS, 50, where=LABELS > 1, rng=0)
    assert np.array_equal(balanced_indices(labels, 50, where=labels > 1, rng=0), expected)
    assert np.array_equal(balanced_indices(LABELS, 50, where=labels > 1, rng=0), expected)


@pytest.mark.parametrize("held", ["numpy", "h5py", "zarr", "open_array"])
def test_blocks_run_on_several_threads_and_give_the_rows_of_one(tmp_path, monkeypatch, held):
    labels = np.random.default_rng(0).integers(-1, 30, 40_000)
    expected = balanced_indices(labels, 100, rng=0).indices
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file.create_dataset("y", data=labels, chunks=(500,), compression="gzip")
    shrink_label_blocks(monkeypatch, rows=1000, most_grown=1000)
    threads, both_have_begun = set(), threading.Barrier(2, timeout=30)
    make_block = resolve_name("dask_sampling.labels.blocks:make_block")

    def noted(*arguments):
        if threading.get_ident() not in threads and len(threads) < 2:
            threads.add(threading.get_ident())
            both_have_begun.wait()
        return make_block(*arguments)

    monkeypatch.setattr("dask_sampling.labels.blocks.make_block", noted)
    with h5py.File(tmp_path / "y.h5") as file, dask.config.set(num_workers=2):
        given = {
            "numpy": lambda: labels,
            "h5py": lambda: file["y"],
            "zarr": lambda: zarr.create_array(tmp_path / "y.zarr", data=labels, chunks=(500,)),
            "open_array": lambda: open_array(tmp_path / "y.h5"),
        }[held]()
        np.testing.assert_array_equal(balanced_indices(given, 100, rng=0).indices, expected)
    assert len(threads) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_draws_after_its_parent_has_used_the_threads():
    labels = np.arange(3_000_000, dtype="i4") % 7
    expected = balanced_indices(labels, 100, rng=0).indices.tolist()
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(
        target=lambda: answers.put(list(balanced_indices(labels, 100, rng=0))), daemon=True
    )
    child.start()
    assert answers.get(timeout=60) == expected
    child.join()
