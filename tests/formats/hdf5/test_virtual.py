"""Virtual HDF5 datasets read as h5py reads them, and plain ones from their sources' raw bytes."""

import json
import os
import pickle
from itertools import pairwise, product
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

from dask_sampling import (
    SamplingError,
    balanced_take,
    explain,
    hdf5_to_zarr,
    iter_batches,
    open_array,
    read_labels,
    take,
    take_points,
    window_view,
)
from tests.arrays import assert_same
from tests.internals import run_command

S = np.s_
ROWS = [19, 0, 7, 7, 12]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "virtual.h5"


def part(path, shape=(10, 4), first=0, dtype="f4", name="x", mode="w", **options):
    values = (first + np.arange(np.prod(shape))).reshape(shape).astype(dtype)
    with h5py.File(path, mode) as file:
        file.create_dataset(name, data=values, **options)
    return h5py.VirtualSource(path.name, name, shape, dtype)


def virtual(path, shape, mappings, dtype="f4", fill=-1, name="x", mode="w"):
    layout = h5py.VirtualLayout(shape, dtype)
    for index, source in mappings:
        layout[index] = source
    with h5py.File(path, mode) as file:
        file.create_virtual_dataset(name, layout, fillvalue=fill)


def two_parts(path, **options):
    a, b = part(path.with_name("a.h5"), **options), part(path.with_name("b.h5"), first=100)
    virtual(path, (20, 4), [(S[:10], a), (S[10:], b)])
    return a, b


def by_h5py(path):
    with h5py.File(path) as file:
        return file["x"][...]


def assert_reads_as_h5py(path, *, raw):
    expected, darr, rng = by_h5py(path), open_array(path, "x"), np.random.default_rng(0)
    assert_same(darr.compute(), expected)
    points = [rng.integers(length, size=9) for length in expected.shape]
    for axis, rows in enumerate(points):
        sample = take(darr, rows, axis=axis)
        assert_same(sample.compute(), expected.take(rows, axis))
        assert (explain(sample).reason is None) == raw
    assert_same(take_points(darr, *points).compute(), expected[tuple(points)])
    if len(expected) > 3:
        starts = rng.integers(len(expected) - 2, size=5)
        windows = take(window_view(darr, 3, before=0), starts)
        assert_same(windows.compute(), expected[starts[:, None] + range(3)])


PINWHEEL = [S[:2, :4], S[:4, 4:], S[4:, 2:], S[2:, :2]]
PLAIN = {
    "rows": lambda a, b: ((20, 4), [(S[:10], a), (S[10:], b)]),
    "columns": lambda a, b: ((10, 8), [(S[:, 4:], a), (S[:, :4], b)]),
    "stacked": lambda a, b: ((3, 10, 4), [(0, a), (2, b)]),
    "stacked last": lambda a, b: ((10, 4, 2), [(S[:, :, 0], a), (S[:, :, 1], b)]),
    "a column as a row": lambda a, b: ((2, 10), [(0, a[:, 1]), (1, b[:, 3])]),
    "gaps": lambda a, b: ((30, 9), [(S[2:12, 1:5], a), (S[15:25, 3:7], b)]),
    "twice": lambda a, b: ((15, 4), [(S[:10], a), (S[10:], a[3:8])]),
    "empty part": lambda a, b: ((10, 4), [(S[:], a), (S[10:], b[:0])]),
    "pinwheel": lambda a, b: (
        (6, 6),
        list(zip(PINWHEEL, [a[:2], a[2:6, :2], b[5:7], b[:4, 1:3]], strict=True)),
    ),
}
NOT_PLAIN = {
    "interleaved": lambda a, b: ((20, 4), [(S[::2], a), (S[1::2], b)]),
    "strided source": lambda a, b: ((5, 4), [(S[:], a[::2])]),
    "overlap": lambda a, b: ((15, 4), [(S[:10], a), (S[5:], b)]),
    "same box": lambda a, b: ((10, 4), [(S[:], a), (S[:], b)]),
    "reshaped": lambda a, b: ((4, 10), [(S[:], a)]),
}


def source_named(file, dataset="x"):
    return h5py.VirtualSource(str(file), dataset, (10, 4))


@pytest.mark.parametrize("name", [*PLAIN, *NOT_PLAIN])
def test_layouts(path, name):
    a = part(path.with_name("a.h5"))
    b = part(path.with_name("b.h5"), first=100, chunks=(3, 3), compression="gzip")
    virtual(path, *(PLAIN | NOT_PLAIN)[name](a, b))
    assert_reads_as_h5py(path, raw=name in PLAIN)


@pytest.mark.parametrize("opened", [str, lambda path: h5py.File(path, driver="core")["x"]])
@pytest.mark.parametrize(
    ("lack", "rows"),
    [
        *product(["file", "dataset", "rows", "file of a source"], [(S[:10], S[10:])]),
        *product(["file", "dataset", "file of a source"], [(S[::2], S[1::2])]),
    ],
)
def test_rows_of_a_missing_source_are_an_error_and_the_others_are_read(path, lack, rows, opened):
    a = part(path.with_name("a.h5"))
    part(path.with_name("b.h5"), (4, 4))
    virtual(path.with_name("inner.h5"), (10, 4), [(S[:], source_named("gone.h5"))])
    b = {
        "file": source_named("gone.h5"),
        "dataset": source_named("b.h5", "y"),
        "rows": h5py.VirtualSource("b.h5", "x", (11, 4))[1:],
        "file of a source": source_named("inner.h5"),
    }[lack]
    virtual(path, (20, 4), [(rows[0], a), (rows[1], b)])
    darr = open_array(opened(path))
    assert_same(take(darr, np.arange(20)[rows[0]]).compute(), by_h5py(path.with_name("a.h5")))
    for lacking in (take(darr, [0, 19]), darr):
        with pytest.raises(SamplingError, match=r"(gone|b)\.h5, which is missing or too short"):
            lacking.compute()


@pytest.mark.parametrize("seed", range(30))
def test_random_layouts(path, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = rng.integers(1, 9, rng.integers(1, 4)).tolist(), rng.choice(["f4", ">i4", "u2"])
    cuts = [pairwise(sorted({0, n, *rng.integers(n, size=2).tolist()})) for n in shape]
    mappings = []
    for number, cell in enumerate(product(*cuts)):
        if number and rng.random() < 0.25:
            continue
        box = [slice(int(rng.integers(low, (low + high + 1) // 2)), high) for low, high in cell]
        lengths = [at.stop - at.start for at in box if at.stop - at.start > 1]
        for _ in range(rng.integers(not lengths, 3)):
            lengths.insert(rng.integers(len(lengths) + 1), 1)
        margins = rng.integers(3, size=(2, len(lengths))) * rng.integers(2)
        own = tuple((lengths + margins.sum(axis=0)).tolist())
        chunks = tuple(int(rng.integers(n)) + 1 for n in own)
        options = [{}, {"chunks": chunks}, {"chunks": chunks, "compression": "gzip"}][number % 3]
        home = path.with_name([path.name, "a.h5", "b.h5"][rng.integers(3)])
        source = part(home, own, 1000 * number, dtype, f"p{number}", "a", **options)
        source.path = "." if home == path else source.path
        if margins.any():
            source = source[tuple(map(slice, margins[0], margins[0] + lengths))]
        mappings.append((tuple(box), source))
    mappings = [mappings[at] for at in rng.permutation(len(mappings))]
    virtual(path, tuple(shape), mappings, dtype, fill=[None, 7][seed % 2], mode="a")
    assert_reads_as_h5py(path, raw=True)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("f8", np.nan), ("?", True), ("c8", 1j), ("S3", None), ("i2,f8", None)]
)
def test_gaps_of_any_type(path, dtype, fill):
    source = part(path.with_name("a.h5"), dtype=dtype)
    virtual(path, (20, 4), [(S[5:15], source)], dtype, fill)
    assert_reads_as_h5py(path, raw=True)


@pytest.mark.parametrize("dtype", ["f8", ">f4", "i4"])
def test_h5py_converts_types(path, dtype):
    two_parts(path, dtype=dtype)
    assert_reads_as_h5py(path, raw=False)


def test_h5py_reads_a_source_that_is_shorter_than_declared(path):
    source = part(path.with_name("a.h5"))
    virtual(path, (8, 4), [(S[:], source[2:])])
    part(path.with_name("a.h5"), (9, 4), chunks=(5, 4), maxshape=(None, 4))
    assert explain(take(path, [0])).reason is not None


@pytest.mark.parametrize("name", ["a0.h5", "a%b.h5"])
def test_h5py_reads_unlimited_mappings_and_patterns(path, name):
    part(path.with_name("a0.h5"), maxshape=(None, 4))
    part(path.with_name("a1.h5"), first=100)
    space, own = (h5py.h5s.create_simple((10, 4), (h5py.h5s.UNLIMITED, 4)) for _ in range(2))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (10, 1), (10, 4))
    own.select_hyperslab((0, 0), (1 if "%" in name else h5py.h5s.UNLIMITED, 1), (10, 1), (10, 4))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, name.encode(), b"x", own)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F32LE, space, creation)
    assert_reads_as_h5py(path, raw=False)


@pytest.mark.parametrize("through", ["virtual", "link"])
def test_h5py_follows_sources_to_further_files(path, through):
    inner, source = path.with_name("inner.h5"), part(path.with_name("a.h5"))
    if through == "virtual":
        virtual(inner, (10, 4), [(S[:], source)])
    else:
        with h5py.File(inner, "w") as file:
            file["x"] = h5py.ExternalLink("a.h5", "x")
    virtual(path, (10, 4), [(S[:], source_named(inner.name))])
    assert_reads_as_h5py(path, raw=False)


def test_a_source_that_is_open_for_writing_gives_its_unflushed_rows(path):
    two_parts(path, chunks=(5, 4))
    assert_reads_as_h5py(path, raw=True)
    with h5py.File(path.with_name("a.h5"), "r+") as file:
        dataset = file["x"]
        dataset[7] = -5
        assert explain(take(path, [7])).reason is not None


def test_sources_are_found_in_the_order_of_hdf5(tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("named", "prefix", "link", "working", "real")]
    for number, folder in enumerate(folders):
        folder.mkdir()
        part(folder / "a.h5", first=100 * number)
    virtual(tmp_path / "real/v.h5", (10, 4), [(S[:], source_named(folders[0] / "a.h5"))])
    link = tmp_path / "link/v.h5"
    link.symlink_to(tmp_path / "real/v.h5")
    monkeypatch.setenv("HDF5_VDS_PREFIX", str(folders[1]))
    monkeypatch.chdir(folders[3])
    for number, folder in enumerate(folders):
        assert by_h5py(link)[0, 0] == 100 * number
        assert_reads_as_h5py(link, raw=True)
        with h5py.File(link) as file:
            assert_same(take(file["x"], [3]).compute(), file["x"][3:4])
        (folder / "a.h5").unlink()


def test_a_prefix_that_hdf5_may_not_expand_is_left_to_it(path, monkeypatch):
    two_parts(path)
    path.with_name("sub").mkdir()
    part(path.with_name("sub") / "a.h5", first=500)
    monkeypatch.setenv("HDF5_VDS_PREFIX", "${ORIGIN}/sub")
    assert_reads_as_h5py(path, raw=False)


def many_parts(path, count=20, **options):
    names = [path.with_name(f"p{at}.h5") for at in range(count)]
    parts = [part(name, first=40 * at, **options) for at, name in enumerate(names)]
    virtual(path, (10 * count, 4), [(S[10 * at : 10 * at + 10], p) for at, p in enumerate(parts)])
    return np.arange(40 * count, dtype="f4").reshape(-1, 4)


@pytest.fixture
def opened(monkeypatch):
    """The names of the source files that h5py opens for reading, once for each time."""
    names, open_it = [], h5py.h5f.open

    def note(name, *arguments, **options):
        if (stem := Path(os.fsdecode(name)).stem) != "virtual":
            names.append(stem)
        return open_it(name, *arguments, **options)

    monkeypatch.setattr(h5py.h5f, "open", note)
    return names


@pytest.mark.parametrize("how", ["take", "view", "blocks", "balanced", "batches"])
def test_only_the_first_source_and_those_that_are_touched_are_opened(path, opened, how):
    values, rows = many_parts(path, chunks=(5, 4), compression="gzip"), [55, 171]
    labels, where = np.arange(200) // 100, np.isin(np.arange(200), rows)
    darr = open_array(path, chunks=(10, 4))
    assert opened == ["p0"]
    for _ in range(2):
        if how == "batches":
            ((found, _),) = iter_batches(darr, labels, 2, where=where, n_batches=1)
        elif how == "blocks":
            found = darr[rows].compute()
        else:
            if how == "balanced":
                sample = balanced_take(darr, labels, where=where, share_chunks=True)
            else:
                sample = take(darr + 0 if how == "view" else darr, rows)
            plan, found = explain(sample), sample.compute()
            assert (plan.reason, plan.chunks_touched, plan.chunks_total) == (None, 2, 40)
        assert_same(np.sort(found, axis=0), values[rows])
    assert sorted(opened) == ["p0", "p17", "p5"]


def test_h5py_reads_only_the_samples_that_touch_an_unusual_source(path):
    values = many_parts(path, 3)
    part(path.with_name("p1.h5"), first=40, dtype="f8")
    darr = open_array(path)
    for rows, is_raw in [([0, 15, 25], False), ([0, 25], True)]:
        sample = take(darr, rows)
        assert_same(sample.compute(), values[rows])
        assert (explain(sample).reason is None) == is_raw
        assert repr(explain(sample))


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_source_that_changes_before_its_first_use_is_an_error_for_its_rows(path, change):
    values = many_parts(path, 3)
    darr = open_array(path)
    path.with_name("p1.h5").unlink()
    if change == "rewritten":
        part(path.with_name("p1.h5"), first=500)
    with pytest.raises(SamplingError, match=r"p1\.h5"):
        take(darr, [5, 15]).compute()
    assert_same(take(darr, [5, 25]).compute(), values[[5, 25]])


def test_batches_do_not_go_on_in_a_replaced_virtual_file(path):
    a, b = two_parts(path)
    batches = iter_batches(path, np.arange(20) % 2, 4)
    virtual(path, (20, 4), [(S[:10], b), (S[10:], a)])
    with pytest.raises(SamplingError, match=r"virtual\.h5.*changed"):
        next(batches)


def test_chunks_are_shared_along_the_axes_of_the_virtual_dataset(path):
    a = part(path.with_name("a.h5"), chunks=(5, 4), compression="gzip")
    virtual(path, (2, 10, 4), [(0, a), (1, a)])
    found, expected = (
        balanced_take(path, np.arange(10) % 2, 4, axis=1, share_chunks=unit, rng=0).compute()
        for unit in (True, (5,))
    )
    assert_same(found, expected)


def test_a_changed_source_is_an_error_until_opened_again(path):
    two_parts(path)
    darr = open_array(path)
    part(path.with_name("a.h5"), first=500, chunks=(2, 2))
    with pytest.raises(SamplingError, match=r"a\.h5.*changed"):
        take(darr, ROWS).compute()
    assert_reads_as_h5py(path, raw=True)


@pytest.mark.parametrize("rows", [[0, 12], [25]], ids=["mapped", "gap"])
@pytest.mark.parametrize("by", ["virtual", "ordinary"])
def test_a_replaced_virtual_file_gives_no_stale_rows(path, rows, by):
    a, b = two_parts(path)
    virtual(path, (30, 4), [(S[:10], a), (S[10:20], b)])
    darr, new = open_array(path), path.with_name("new.h5")
    planned = take(darr, rows)
    if by == "virtual":
        virtual(new, (30, 4), [(S[:10], b), (S[20:], a)])
    else:
        part(new, (30, 4), first=500)
    os.replace(new, path)
    with pytest.raises(SamplingError, match=r"virtual\.h5.*changed"):
        planned.compute()
    assert_same(take(darr, rows).compute(), by_h5py(path)[rows])
    assert_same(darr.compute(), by_h5py(path))
    path.unlink()
    for lazy in (planned, darr):
        with pytest.raises(SamplingError, match=r"virtual\.h5"):
            lazy.compute()


def test_other_changes_to_the_virtual_file_do_no_harm(path):
    two_parts(path)
    sample, expected = take(path, ROWS), by_h5py(path)[ROWS]
    with h5py.File(path, "r+") as file:
        file["notes"] = [1, 2]
        assert_same(sample.compute(), expected)
    assert_same(sample.compute(), expected)


def test_what_hdf5_cached_of_a_source_does_not_outlive_the_handle(path):
    two_parts(path)
    part(path.with_name("new.h5"), first=500, chunks=(2, 2))
    with h5py.File(path.with_name("a.h5")) as file:
        held = file["x"]
        path.with_name("a.h5").write_bytes(path.with_name("new.h5").read_bytes())
        open_array(path)
        del held
    assert_reads_as_h5py(path, raw=True)


def test_an_open_dataset_is_read_raw(path):
    two_parts(path)
    with h5py.File(path) as file:
        sample = take(da.from_array(file["x"], chunks=7), ROWS)
        assert explain(sample).reason is None
        assert_same(sample.compute(), by_h5py(path)[ROWS])


def test_tasks_pickle_with_only_the_sources_that_they_read(path):
    two_parts(path)
    sample, darr = take(path, [3, 4]), open_array(path)
    assert b"b.h5" not in pickle.dumps(sample)
    assert_same(pickle.loads(pickle.dumps(sample)).compute(), by_h5py(path)[3:5])
    assert_same(pickle.loads(pickle.dumps(darr)).compute(), by_h5py(path))


def test_labels_conversion_and_info(path):
    a, b = two_parts(path)
    virtual(path, (20,), [(S[:10], a[:, 0]), (S[10:], b[:, 0])], name="labels", mode="a")
    assert_same(np.asarray(read_labels(path, "labels")), by_h5py(path)[:, 0])
    hdf5_to_zarr(path, path.with_name("out.zarr"))
    assert_same(zarr.open(path.with_name("out.zarr"))["x"][...], by_h5py(path))
    shown = run_command(["info", str(path), "--dataset", "x", "--json"])
    assert json.loads(shown.stdout)["layout"]["reason"] is None


@pytest.mark.parametrize("target", ["virtual.h5", "a.h5", "b.h5"])
def test_no_file_of_a_virtual_dataset_is_overwritten(path, monkeypatch, target):
    two_parts(path)
    monkeypatch.chdir(path.parent)
    before = Path(target).read_bytes()
    np.save("labels.npy", np.arange(20) % 2)
    result = run_command(f"sample {path.name} -l labels.npy --overwrite -o {target}")
    assert "would change the input" in result.stderr
    assert Path(target).read_bytes() == before


def test_members_of_a_sparse_matrix_may_be_virtual(path):
    matrix = scipy.sparse.csr_matrix(np.arange(80, dtype="f4").reshape(20, 4) % 3)
    with h5py.File(path.with_name("a.h5"), "w") as file:
        file["x"] = matrix.data
    source = h5py.VirtualSource("a.h5", "x", matrix.data.shape)
    virtual(path, matrix.data.shape, [(S[:], source)], name="m/data")
    with h5py.File(path, "a") as file:
        file["m/indices"], file["m/indptr"] = matrix.indices, matrix.indptr
        file["m"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    assert_same(take(open_array(path, "m"), ROWS).compute().toarray(), matrix[ROWS].toarray())
