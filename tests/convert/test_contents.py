"""How each feature of HDF5 arrives in the store, as zarr reads it."""

import json
import os

import h5py
import numpy as np
import pytest
import zarr

from dask_sampling import SamplingError, hdf5_to_zarr
from dask_sampling.convert.hdf5.names import safe_names
from tests.arrays import assert_same, positional
from tests.convert.stores import VALUES, assert_copy_of, read, read_with_tensorstore, snapshot

TEXT = h5py.string_dtype()
NUMERIC = ["?", "i1", "u8", ">i2", "f2", ">f4", "f8", "c8", ">c16"]
COMPOUND = {
    "flat": [("a", ">i4"), ("b", "S3"), ("c", "?")],
    "padded": np.dtype([("a", "u1"), ("b", "f8")], align=True),
    "nested": [("a", [("x", ">f4"), ("y", "i2")]), ("b", "i1")],
    "with-array": [("a", "f4", (2, 3)), ("b", "i2")],
}


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        yield file


@pytest.fixture
def convert(file, target):
    """Close the file and convert it."""
    path = file.filename

    def convert(**options):
        file.close()
        return hdf5_to_zarr(path, target, **options)

    return convert


def reasons(notes):
    return {note.path: note.reason for note in notes}


def test_every_type_keeps_its_values_as_scalar_empty_and_full(file, convert, target, zarr_format):
    arrays = {dtype: positional((45, 3), dtype) for dtype in [*NUMERIC, "S7"]}
    arrays |= {name: positional((45,), dtype) for name, dtype in COMPOUND.items()}
    arrays["odd"] = np.array([np.nan, -0.0, np.inf, -np.nan, 0.0] * 9)
    arrays["negative-zeros"] = np.full(45, complex(-0.0, -0.0))
    arrays["opaque"] = positional((45,), "i4").view("V4")
    arrays["text"] = np.array([f"é{row}".encode() * (row % 3) for row in range(45)], TEXT)
    arrays["latin"] = np.array([b"\xe9t\xe9", b""] * 20, h5py.string_dtype("ascii"))
    arrays["people"] = np.array(
        [("zoë".encode() * n, n) for n in range(45)], [("s", TEXT), ("n", "i2")]
    )
    for name, values in arrays.items():
        file[f"full/{name}"], file[f"empty/{name}"] = values, values[:0]
        file[f"scalar/{name}"] = values.ravel()[1:2].reshape(())
    report = convert(zarr_format=zarr_format, chunks=4)
    assert not report.skipped
    root = zarr.open_group(target, mode="r")
    for name, values in arrays.items():
        assert_copy_of(root[f"full/{name}"], values)
        assert_copy_of(root[f"empty/{name}"], values[:0])
        assert_copy_of(root[f"scalar/{name}"], values.ravel()[1:2].reshape(()))
    for name in NUMERIC:
        assert_copy_of(read_with_tensorstore(target / "full" / name), arrays[name])
    assert root["full/text"][1] == "é1"
    assert root["full/people"][2]["s"] == "zoëzoë"
    assert {"/full/latin", "/full/with-array", "/full/people"} <= set(reasons(report.changed))


def test_enums_dates_array_types_and_null_spaces_arrive(file, convert, target, zarr_format):
    colours = {"RED": 0, "BLUE": 42}
    file["enum"] = np.array([42, 0], h5py.enum_dtype(colours, basetype=">i2"))
    dates = np.array(["2020-01-01", "NaT", "1970-01-01"], "M8[s]")
    file["dates"] = dates.astype(h5py.opaque_dtype(dates.dtype))
    file.create_dataset("vectors", (600,), ("f4", (7,)), chunks=(9,))[...] = VALUES
    file["null"] = h5py.Empty("f4")
    assert list(reasons(convert(zarr_format=zarr_format).changed)) == ["/null"]
    assert_same(read(target, "enum"), np.array([42, 0], "i2"))
    assert zarr.open(target)["enum"].attrs["hdf5_enum"] == colours
    assert_same(read(target, "dates"), dates)
    assert_same(read(target, "vectors"), VALUES)
    assert_same(read(target, "null"), np.empty(0, "f4"))


def test_attributes_become_strict_json(file, convert, target, zarr_format):
    cases = {
        "int": (np.uint64(2**63 + 1), 2**63 + 1),
        "float": (np.float32(0.5), 0.5),
        "bool": (np.True_, True),
        "matrix": (np.eye(2, dtype=">i2"), [[1, 0], [0, 1]]),
        "one": (np.array([1.5]), [1.5]),
        "bytes": (np.bytes_("é".encode()), "é"),
        "latin": (np.bytes_(b"\xe9"), "é"),
        "texts": (["a", "ß"], ["a", "ß"]),
        "nan": (np.array([np.nan, -np.inf, 1]), ["NaN", "-Infinity", 1]),
        "complex": (1 + 2j, [1, 2]),
        "record": (np.array((1, b"x"), [("a", "i4"), ("b", "S1")]), {"a": 1, "b": "x"}),
        "opaque": (np.void(b"\x00\xff"), "AP8="),
        "nothing": (h5py.Empty("f4"), None),
        "none": (np.empty(0), []),
        "reference": (file.create_group("g").ref, "/g"),
    }
    file["x"] = VALUES
    for item in (file, file["x"]):
        item.attrs.update({name: given for name, (given, _) in cases.items()})
    report = convert(zarr_format=zarr_format)
    expected = {name: stored for name, (_, stored) in cases.items()}
    root = zarr.open_group(target, mode="r")
    assert dict(root.attrs) == expected
    assert {name: root["x"].attrs[name] for name in cases} == expected
    assert {note.path for note in report.changed if note.path.startswith("/x")} == {
        f"/x@{name}" for name in ("latin", "nan", "complex", "opaque", "reference")
    }
    assert_same(read_with_tensorstore(target / "x"), VALUES)


def test_what_zarr_cannot_hold_is_refused_or_else_listed(file, convert, target, tmp_path):
    file["x"] = VALUES
    file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
    file.create_dataset("references", (2,), h5py.ref_dtype)
    file[b"caf\xe9"] = [1]
    file["type"] = np.dtype("f4")
    file["x"].attrs["region"] = file["x"].regionref[:2]
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
    file.create_virtual_dataset("virtual", layout)
    with pytest.raises(SamplingError, match=r"/ragged: .*/references: .*skip_unsupported=True"):
        convert()
    assert not target.exists()
    with pytest.warns(UserWarning, match="Skipped .*/ragged"):
        report = hdf5_to_zarr(tmp_path / "in.h5", target, skip_unsupported=True)
    skipped = reasons(report.skipped)
    assert "UTF-8" in skipped.pop("/caf\udce9")
    assert set(skipped) == {"/ragged", "/references", "/x@region", "/virtual"}
    assert "gone.h5" in skipped["/virtual"]
    assert all(path in str(report) for path in skipped)
    assert list(zarr.open_group(target, mode="r")) == ["x"]
    with pytest.raises(SamplingError, match=r"'ragged' in .* varying length"):
        hdf5_to_zarr(tmp_path / "in.h5", tmp_path / "one.zarr", dataset="ragged")
    assert not (tmp_path / "one.zarr").exists()


def test_links_are_copied_but_cycles_and_dead_ends_are_not(file, convert, target, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["g/x"] = -VALUES
    file["g/x"] = VALUES
    file["hard"], file["soft"] = file["g/x"], h5py.SoftLink("/g")
    file["outside"] = h5py.ExternalLink("other.h5", "/g")
    file["g/up"], file["dead"] = file["/"], h5py.SoftLink("/nowhere")
    file["loop"] = h5py.SoftLink("/loop")
    layout = h5py.VirtualLayout(VALUES.shape, "f4")
    layout[:] = h5py.VirtualSource("other.h5", "g/x", VALUES.shape)
    file.create_virtual_dataset("virtual", layout)
    with pytest.warns(UserWarning, match="Skipped"):
        report = convert(skip_unsupported=True)
    assert set(reasons(report.skipped)) == {"/g/up", "/soft/up", "/dead", "/loop"}
    for path in ("g/x", "hard", "soft/x"):
        assert_same(read(target, path), VALUES)
    for path in ("outside/x", "virtual"):
        assert_same(read(target, path), -VALUES)


def test_links_that_double_at_every_level_do_not_explode(file, convert, monkeypatch):
    monkeypatch.setattr("dask_sampling.convert.hdf5.walk._MOST_COPIES_OF_GROUP", 4)
    group = file
    for _ in range(40):
        group["b"] = group.create_group("a")
        group = group["a"]
    with pytest.warns(UserWarning, match="copied 4 times"):
        report = convert(skip_unsupported=True)
    assert len(report.groups) <= 4 * 40
    assert "/".join("a" * 40) in report.groups


def test_no_name_leaves_the_target_or_shadows_metadata(file, convert, target, zarr_format):
    names = ["..", "%2E%2E", "zarr.json", ".zarray", ".unfinished", "..\\..\\a", "a\nb", "x" * 300]
    names += ["<b>é [1]*", "c"]
    for number, name in enumerate(names):
        file.create_group(name).create_group("..").create_dataset("..", data=[number])
    report = convert(zarr_format=zarr_format)
    assert sorted(os.listdir(target.parent)) == ["in.h5", "out.zarr"]
    root = zarr.open_group(target, mode="r", use_consolidated=False)
    found = {name: group["%2E%2E/%2E%2E"][0] for name, group in root.groups()}
    assert sorted(found.values()) == list(range(len(names)))
    assert (found["%2E%2E"], found["<b>é [1]*"]) == (1, 8)
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()


def test_names_that_differ_in_case_are_kept_apart_where_case_is_ignored():
    assert safe_names(["X", "x"], fold_case=True) == {"X": "X", "x": "x_"}
    assert safe_names(["X", "x"], fold_case=False) == {"X": "X", "x": "x"}


@pytest.mark.parametrize("layout", ["sampling", "keep"])
@pytest.mark.parametrize("fill", [0, -7, np.nan])
def test_unwritten_chunks_stay_absent(file, convert, target, zarr_format, layout, fill):
    huge = file.create_dataset("x", (10**11, 7), "f4", chunks=(600, 7), fillvalue=fill)
    huge[6 * 10**10 : 6 * 10**10 + 600] = VALUES
    file.create_dataset("untouched", (10**9,), "f4", fillvalue=fill)
    convert(zarr_format=zarr_format, layout=layout)
    stored = [key for key in snapshot(target) if key[-1].isdigit()]
    assert len(stored) == 1
    expected = np.full((602, 7), fill, "f4")
    expected[1:-1] = VALUES
    root = zarr.open_group(target, mode="r")
    assert_same(root["x"][6 * 10**10 - 1 : 6 * 10**10 + 601], expected)
    assert_same(root["untouched"][-2:], np.full(2, fill, "f4"))


def test_partly_written_datasets_read_as_h5py_reads_them(file, convert, target, zarr_format):
    record = np.dtype([("a", "i2"), ("b", "S2")])
    with_array = np.dtype([("a", "i2", (2,)), ("b", "i2")])
    cases = {
        "never": ("i4", {"fillvalue": 5, "fill_time": "never"}),
        "lzf": ("i4", {"fillvalue": 5, "compression": "lzf"}),
        "text": (TEXT, {}),
        "filled-text": (TEXT, {"fillvalue": b"n/a"}),
        "bytes": ("S3", {"fillvalue": b"n/a"}),
        "record": (record, {}),
        "filled-record": (record, {"fillvalue": np.array((3, b"z"), record)}),
        "filled-array": (with_array, {"fillvalue": np.array(([1, 2], 3), with_array)}),
        "masked": ("i4", {"fillvalue": 5}),
        "dates": (h5py.opaque_dtype(np.dtype("M8[s]")), {}),
    }
    for name, (dtype, options) in cases.items():
        dataset = file.create_dataset(name, (20,), dtype, chunks=(4,), **options)
        written = np.array([b"a"] * 4, TEXT) if dtype is TEXT else positional((4,), dtype)
        dataset[8:12] = written
    file["masked"].attrs["_FillValue"] = -1
    expected = {name: file[name][...] for name in cases}
    convert(zarr_format=zarr_format, layout="keep")
    for name, values in expected.items():
        assert_copy_of(zarr.open_group(target, mode="r")[name], values)


def test_chunks_that_hdf5_lists_in_wrong_places_are_still_copied(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("x", (12, 12), "i4", chunks=(2, 3), maxshape=(12, None))
        dataset[2:4, 6:12] = 9
        expected = dataset[...]
    hdf5_to_zarr(tmp_path / "in.h5", target, layout="keep")
    assert_same(read(target), expected)


def test_a_group_or_a_dataset_becomes_the_root(file, tmp_path, zarr_format):
    file["g/x"], file["other"] = VALUES, [1]
    file["g"].attrs["link"] = file["g/x"].ref
    # The file is still open for writing, and nothing has been flushed.
    hdf5_to_zarr(file["g"], tmp_path / "g.zarr", zarr_format=zarr_format)
    hdf5_to_zarr(file, tmp_path / "x.zarr", dataset="/g/x", zarr_format=zarr_format)
    group = zarr.open_group(tmp_path / "g.zarr", mode="r")
    assert (list(group), group.attrs["link"]) == (["x"], "/x")
    assert_same(group["x"][...], VALUES)
    assert_same(read(tmp_path / "x.zarr", ""), VALUES)
    assert_same(read_with_tensorstore(tmp_path / "x.zarr"), VALUES)


@pytest.mark.parametrize("dataset", [None, "x"])
def test_the_store_records_its_format_version(source, target, zarr_format, dataset):
    hdf5_to_zarr(source, target, dataset=dataset, zarr_format=zarr_format)
    document = json.loads((target / (".zmetadata", "zarr.json")[zarr_format - 2]).read_text())
    stamp = document.get("consolidated_metadata", document)["dask_sampling"]
    assert stamp["format_version"] == 1
