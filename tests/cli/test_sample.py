import json
import os
from pathlib import Path

import blosc2
import dask
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from dask.callbacks import Callback
from distributed import get_task_stream

from dask_sampling import balanced_indices, open_array, subset
from tests.arrays import assert_same
from tests.memory import allocating_under

SAMPLE = "sample big.h5 -d x -c y -n 50 --seed 3"
SUFFIXES = [".npz", ".h5", ".zarr"]
SAVED = Path(__file__).parent / "saved"


def load(path):
    """Every array of a saved sample, as the container's own library reads it."""
    if str(path).endswith(".npz"):
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    if str(path).endswith(".zarr"):
        members = zarr.open_group(path, mode="r").members(max_depth=None)
        return {name: np.asarray(item[...]) for name, item in members if hasattr(item, "shape")}
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][...] for name in names if hasattr(file[name], "shape")}


def plain(value):
    """Values as nested lists, with text decoded."""
    if isinstance(value, np.ndarray):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_saved_sample_is_the_one_that_the_library_draws(run, data, labels, suffix):
    result = run(f"{SAMPLE} -o out{suffix}")
    saved, selection = load(f"out{suffix}"), balanced_indices(labels, 50, rng=3)
    assert_same(saved["rows"], data[selection.indices])
    assert_same(open_array(f"out{suffix}", "rows").compute(), data[selection.indices])
    for name in ("indices", "labels", "weights", "clusters", "sizes", "counts"):
        assert_same(saved[name], getattr(selection, name))
    assert [plain(saved[name]) for name in ("format_version", "seed", "shape")] == [1, 3, [50, 4]]
    assert json.loads(plain(saved["origin"]))["dataset"] == "x"
    assert result.stdout == f"{selection}\n"
    assert result.stderr == f"Saved 50 rows to out{suffix}.\n"
    assert sorted(os.listdir()) == ["big.h5", f"out{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_layout_is_still_that_of_format_version_1(run, suffix):
    np.save("x.npy", np.arange(12, dtype="int16").reshape(6, 2))
    Path("y.csv").write_text("y\na\na\né\na\na\na\n", "utf-8")
    run(f"sample x.npy -l y.csv -c y -n 3 --seed {2**64 - 1} -o out{suffix}")
    kept, new = load(SAVED / f"v1{suffix}"), load(f"out{suffix}")
    for name in kept.keys() - {"origin"}:
        assert (new[name].dtype, plain(new[name])) == (kept[name].dtype, plain(kept[name])), name
    assert (plain(kept["clusters"]), plain(kept["seed"])) == (["a", "é"], 2**64 - 1)
    assert_same(open_array(SAVED / f"v1{suffix}", "rows").compute(), new["rows"])


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".h5ad"])
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_sample_of_a_release_opens_whole_and_its_seed_draws_it_again(release, suffix):
    path, labels = SAVED / f"{release}{suffix}", np.repeat(["a", "é"], [18, 2])
    record = "uns/dask_sampling/" * (suffix == ".h5ad")
    kept = {name.removeprefix(record): values for name, values in load(path).items()}
    options = {"rng": int(kept["seed"]), "share_chunks": tuple(kept["chunk_shape"])}
    drawn = balanced_indices(labels, per_cluster=3, oversample=True, **options)
    for name in ("indices", "labels", "weights", "clusters", "sizes", "counts"):
        assert plain(kept[name]) == plain(getattr(drawn, name)), name
    rows = open_array(path, "X" if record else "rows").compute()
    assert_same(rows, np.arange(40, dtype="f4").reshape(20, 2)[drawn])


def test_a_table_of_release_0_3_opens_whole_and_its_seed_draws_it_again():
    table, labels = subset(SAVED / "0.3.0.parquet", range(6)), np.repeat(["a", "é"], [18, 2])
    kept = json.loads(table.schema.metadata[b"dask_sampling"])
    options = {"rng": kept["seed"], "share_chunks": tuple(kept["chunk_shape"])}
    drawn = balanced_indices(labels, per_cluster=3, oversample=True, **options)
    columns = {"x": 2 * drawn.indices, "kind": drawn.labels}
    columns |= {"_row": drawn.indices, "_weight": drawn.weights}
    assert table.to_pydict() == {name: plain(each) for name, each in columns.items()}
    assert [kept["clusters"][at] for at in kept["cluster_of_row"]] == plain(drawn.labels)
    assert [kept[name] for name in ("format_version", "sizes", "counts")] == [1, [18, 2], [3, 3]]


def test_the_saved_seed_draws_the_same_rows_again(run, data):
    run("sample big.h5 -d x -c y -n 50 -o a.npz")
    run("sample big.h5 -d x -c y -n 50 -o b.npz --seed", load("a.npz")["seed"])
    assert_same(load("a.npz")["indices"], load("b.npz")["indices"])


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ("--per-cluster 12", {"per_cluster": 12}),
        ("-n 30 --strategy equal", {"N": 30, "strategy": "equal"}),
        ("-n 30 --exclude -1 --exclude 10.0", {"N": 30, "exclude": [-1, 10]}),
        ("", {}),
    ],
)
def test_options_reach_the_draw(run, data, labels, options, draw):
    run(f"sample big.h5 -d x -c y --seed 1 -o out.npz {options}")
    assert_same(load("out.npz")["indices"], balanced_indices(labels, rng=1, **draw).indices)


def test_very_many_labels_are_streamed_to_the_same_sample(run, data, labels, monkeypatch):
    monkeypatch.setattr("dask_sampling.opening.labels._MOST_LABELS_HELD", 100)
    monkeypatch.delattr("dask_sampling.cli.inputs.read_columns")
    run(f"{SAMPLE} --exclude -1 -o out.npz")
    assert_same(load("out.npz")["indices"], balanced_indices(labels, 50, exclude=-1, rng=3).indices)


def test_text_labels_are_excluded_as_text_and_a_typo_gets_a_warning(run):
    np.save("x.npy", np.arange(5))
    Path("y.csv").write_text("id,y\n1,7\n2,007\n3,\n4,noise\n5,7\n")
    result = run("sample x.npy -l y.csv -c -1 -o out.npz --exclude 007 --exclude nosie")
    assert plain(load("out.npz")["labels"]) == ["7", "noise", "7"]
    assert "label 'nosie' that --exclude names. The labels are 'noise'" in result.stderr
    assert "Warning: 1 row has a missing label" in result.stderr
    assert "or pass --exclude '' to leave" in result.stderr
    assert "Warning" not in run("sample x.npy -l y.csv -c y --dry-run --exclude", "").stderr
    refused = run("sample x.npy -l y.csv -c y --dry-run --exclude Noise", status=1)
    assert "--exclude has 'Noise', which is no label, so 'noise' would stay in" in refused.stderr


def test_a_nested_count_is_for_each_value_of_the_first_column(run):
    np.save("x.npy", np.arange(60))
    Path("y.csv").write_text("kind,donor\n" + "".join(f"{n % 2},{n % 3}\n" for n in range(60)))
    run("sample x.npy -l y.csv -c kind -c donor --strategy nested --per-cluster 6 -o out.npz")
    assert np.bincount(load("out.npz")["rows"] % 6).tolist() == [2] * 6


def test_several_columns_and_files_combine(run):
    for part in (2, 10):
        np.save(f"x{part}.npy", [part, part + 1])
        Path(f"y{part}.csv").write_text(f"site,kind\n{part},a\n{part},b\n")
    run("sample x*.npy -l y*.csv -c site -c kind --strategy nested -o out.h5")
    saved = load("out.h5")
    assert plain(saved["rows"]) == [2, 3, 10, 11]
    assert plain(saved["labels"]) == [["2", "a"], ["2", "b"], ["10", "a"], ["10", "b"]]


TEXT = ["", "é", "longer text", "z"]
ROWS = {
    "unicode": np.array([TEXT, TEXT[::-1]]).T,
    "bytes": np.array([b"", b"\xff", b"ab", b"c"]),
    "big-endian": np.arange(8, dtype=">i4").reshape(4, 2),
    "zeros": np.zeros((4, 2), "complex64"),
    "times": np.arange(4).astype("datetime64[s]"),
    "records": np.array([(n, t, n / 2) for n, t in enumerate(TEXT)], np.dtype("i1,U11,>f8", True)),
    "timed records": np.array([(n, n % 2) for n in range(4)], "M8[s],?"),
    "no columns": np.empty((4, 0)),
}


def save_all_rows(run, source, suffix, status=0):
    np.save("y.npy", [0, 0, 1, 1])
    with dask.config.set({"array.chunk-size": 150}):
        return run(f"sample {source} -l y.npy -o out{suffix}", status=status)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", ROWS)
def test_rows_of_any_dtype_are_saved(run, kind, suffix):
    np.save("x.npy", ROWS[kind])
    save_all_rows(run, "x.npy", suffix)
    saved = load(f"out{suffix}")["rows"]
    if kind in ("unicode", "records"):
        assert plain(saved) == plain(ROWS[kind])
    else:
        assert_same(saved, ROWS[kind])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("source", ["x.h5 -d text", "x.h5 -d records", "x.zarr"])
def test_text_of_any_length_is_saved_without_pickling(run, source, suffix):
    records = np.array(list(enumerate(TEXT)), [("n", "i2"), ("text", h5py.string_dtype())])
    with h5py.File("x.h5", "w") as file:
        file["text"], file["records"] = TEXT, records
    zarr.create_array("x.zarr", shape=(4,), dtype=str)[:] = TEXT
    save_all_rows(run, source, suffix)
    assert plain(load(f"out{suffix}")["rows"]) == (plain(records) if "records" in source else TEXT)


@pytest.mark.skipif(np.finfo(np.longdouble).bits == 64, reason="long double is double here")
def test_long_doubles_are_refused_by_zarr_alone(run):
    np.save("x.npy", np.ones(4, np.longdouble) / 3)
    assert "as .h5" in save_all_rows(run, "x.npy", ".zarr", status=1).stderr
    save_all_rows(run, "x.npy", ".h5")
    assert load("out.h5")["rows"].tolist() == np.load("x.npy").tolist()


def test_rows_that_a_format_cannot_hold_name_one_that_can(run):
    with h5py.File("x.h5", "w") as file:
        ragged = file.create_dataset("ragged", (4,), h5py.vlen_dtype("i4"))
        ragged[1] = [1, 2]
        file["nested"] = np.ones(4, [("a", "i4", (2,))])
    assert "saved as .h5" in save_all_rows(run, "x.h5 -d ragged", ".npz", status=1).stderr
    assert "as .h5" in save_all_rows(run, "x.h5 -d nested", ".zarr", status=1).stderr
    assert sorted(os.listdir()) == ["x.h5", "y.npy"]
    save_all_rows(run, "x.h5 -d ragged", ".h5")
    assert plain(load("out.h5")["rows"]) == [[], [1, 2], [], []]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_sparse_rows_stay_sparse(run, suffix):
    dense = np.arange(40.0).reshape(4, 10) * [[1], [0], [1], [1]]
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_matrix(dense))
    save_all_rows(run, "x.npz", suffix)
    saved = load(f"out{suffix}")
    parts = tuple(saved[f"rows/{name}"] for name in ("data", "indices", "indptr"))
    assert_same(scipy.sparse.csr_matrix(parts, saved["shape"]).toarray(), dense)
    if suffix != ".npz":
        assert_same(open_array(f"out{suffix}", "rows").compute().toarray(), dense)


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_a_sample_streams_in_far_less_memory_than_its_size(run, suffix):
    blosc2.full((32, 125_000), 1.0, urlpath="x.b2nd", chunks=(1, 125_000))
    np.save("y.npy", np.arange(32) % 2)
    with dask.config.set({"array.chunk-size": "2MB"}):
        run("sample x.b2nd -l y.npy -n 2 -o", f"warm{suffix}")
        with allocating_under(32 * 125_000 * 8 / 2):
            run(f"sample x.b2nd -l y.npy -o out{suffix}")
    rows = load(f"out{suffix}")["rows"]
    assert (rows.sum(), rows.itemsize) == (32 * 125_000, 8)


def test_an_npz_too_big_for_memory_is_refused(run, data, monkeypatch):
    monkeypatch.setattr("dask_sampling.write.sinks._SURELY_FITS_BYTES", 0)
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 1000)
    assert "Save it as .h5 or .zarr" in run(f"{SAMPLE} -o out.npz", status=1).stderr


def test_a_dry_run_prints_the_plan_and_neither_reads_nor_writes(run, data, no_compute):
    with no_compute():
        assert "ReadPlan: direct path" in run(f"{SAMPLE} --dry-run -o out.h5").stdout
    assert os.listdir() == ["big.h5"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_output_is_replaced_only_on_request_and_only_by_a_whole_one(run, data, suffix):
    run(f"{SAMPLE} -o out{suffix}")
    assert "--overwrite" in run(f"{SAMPLE} -n 9 -o out{suffix}", status=1).stderr

    def interrupt(*args):
        raise KeyboardInterrupt

    with Callback(posttask=interrupt):
        assert run(f"{SAMPLE} -o out{suffix} --overwrite", status=130).stderr == "Interrupted.\n"
    assert len(load(f"out{suffix}")["rows"]) == 50
    run(f"{SAMPLE} -n 9 -o out{suffix} --overwrite")
    assert len(load(f"out{suffix}")["rows"]) == 9
    assert sorted(os.listdir()) == ["big.h5", f"out{suffix}"]


def test_a_file_that_appears_meanwhile_is_not_replaced(run, data):
    with Callback(posttask=lambda *state: Path("out.h5").write_text("another's")):
        assert "--overwrite" in run(f"{SAMPLE} -o out.h5", status=1).stderr
    assert Path("out.h5").read_text() == "another's"


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("big.h5", "big.h5"),
        ("big.h5", "soft.h5"),
        ("big.h5", "hard.h5"),
        ("linking.h5", "big.h5"),
        ("virtual.h5", "big.h5"),
        ("big.h5", "outer.zarr"),
        ("outer.zarr", "outer.zarr/inner.h5"),
    ],
)
def test_an_input_is_never_an_output(run, data, labels, source, output):
    os.symlink("big.h5", "soft.h5")
    os.link("big.h5", "hard.h5")
    with h5py.File("linking.h5", "w") as file:
        file["x"] = h5py.ExternalLink("big.h5", "x")
    with h5py.File("virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(data.shape, data.dtype)
        layout[:] = h5py.VirtualSource("big.h5", "x", data.shape)
        file.create_virtual_dataset("x", layout)
    zarr.open_group("outer.zarr").create_array("x", data=data)
    np.save("outer.zarr/y.npy", labels)
    result = run(f"sample {source} -d x -l outer.zarr/y.npy --overwrite -o {output}", status=1)
    assert "would change the input" in result.stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("sample big.h5 -d x -c z -o o.h5", 1, "no dataset 'z'. It has 'x', 'y'"),
        ("sample big.h5 -c y -o o.h5", 1, "name one as --dataset"),
        ("sample big.h5 -d x -l a.csv -c kinds -o o.h5", 1, "It has 'kind', 'id'"),
        ("sample big.h5 -d x -l a.csv -c kind -o o.h5", 1, "2 labels in "),
        ("sample big.h5 -d x -c x -o o.h5", 1, "labels of shape (600, 4)"),
        ("sample absent.h5 -c y -o o.h5", 1, "absent.h5 does not exist"),
        ("sample big.h5 -d x -o o.h5", 2, "--column"),
        (SAMPLE, 2, "-o OUT"),
        (f"{SAMPLE} --per-cluster 2 -o o.h5", 2, "not both"),
        (f"{SAMPLE} -o o.csv", 1, "must end in one of .npz"),
        (f"{SAMPLE} -o o.h5ad", 1, "Only AnnData"),
        (f"{SAMPLE} -o absent/o.h5", 1, "does not exist. Make it"),
        (f"{SAMPLE} -o memory://o.h5", 1, "is a URL"),
        (f"{SAMPLE} -o work.zarr --overwrite", 1, "neither a file nor a Zarr store"),
        (f"{SAMPLE} -o o.h5 --exclude -1 --exclude 2 --exclude 10", 1, "No row can be drawn"),
        (f"{SAMPLE} -o o.h5 --storage-option anon", 2, "KEY=VALUE"),
        (f"{SAMPLE} -o o.h5 --scheduler nonsense://", 1, "No dask scheduler"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(run, data, command, status, message):
    Path("a.csv").write_text("id,kind\n1,a\n2,b\n")
    Path("work.zarr/thesis").mkdir(parents=True)
    result = run(command, status=status)
    assert message in result.stderr
    assert not result.stdout
    assert sorted(os.listdir()) == ["a.csv", "big.h5", "work.zarr"]


@pytest.mark.parametrize("command", ["sample --dry-run", "info"])
def test_labels_print_as_text(run, command):
    np.save("x.npy", np.arange(2))
    np.save("y.npy", ["[/bold] :smile:", "\x1b[2J"])
    printed = run(f"{command} x.npy -l y.npy").stdout
    assert "[/bold] :smile:" in printed
    assert "\\x1b[2J" in printed


def test_a_url_is_sampled_and_its_secret_is_not_saved(run, data, http_server):
    run("sample", f"{http_server.url('big.h5')}?key=hunter2", *SAMPLE.split()[2:], "-o", "out.npz")
    saved = load("out.npz")
    assert_same(saved["rows"], data[saved["indices"]])
    assert b"hunter2" not in plain(saved["origin"]).encode()


def test_rows_are_read_on_the_scheduler_that_is_named(run, data, request):
    client = request.getfixturevalue("_two_workers")
    with get_task_stream(client) as stream:
        run(f"{SAMPLE} -o out.h5 --scheduler", client.scheduler.address)
    saved = load("out.h5")
    assert_same(saved["rows"], data[saved["indices"]])
    assert any("read-rows" in str(task["key"]) for task in stream.data)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shared_chunks_are_recorded_and_repeated_rows_are_saved(run, data, labels, suffix):
    with dask.config.set({"array.chunk-size": "200B"}):
        run(f"{SAMPLE} --strategy equal --oversample --share-chunks -o out{suffix}")
    saved = load(f"out{suffix}")
    selection = balanced_indices(
        labels, 50, strategy="equal", oversample=True, share_chunks=10, rng=3
    )
    assert len(set(selection)) < 50
    assert_same(saved["chunk_shape"], np.array([10]))
    assert_same(saved["indices"], selection.indices)
    assert_same(saved["rows"], data[selection.indices])
    assert json.loads(plain(saved["origin"]))["oversample"] is True


def test_a_sample_without_shared_chunks_records_none(run, data, labels):
    run(f"{SAMPLE} -o out.npz")
    saved = load("out.npz")
    assert saved.keys() == load(SAVED / "v1.npz").keys()
    assert not {"oversample", "share_chunks"} & json.loads(plain(saved["origin"])).keys()
    np.save("x.npy", data)
    result = run("sample x.npy -l big.h5 -c y -n 50 --seed 3 --share-chunks -o flat.npz")
    assert "no chunks to share" in result.stderr
    assert load("flat.npz").keys() == saved.keys()
    assert_same(load("flat.npz")["indices"], saved["indices"])


def test_a_refused_oversample_names_its_flags(run, data):
    result = run("sample big.h5 -d x -c y --oversample --dry-run -n", 10**11, status=1)
    assert "--oversample gives at most 1,000,000,000 rows" in result.stderr
    assert "Lower -n." in result.stderr
