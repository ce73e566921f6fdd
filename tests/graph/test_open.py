import copy
import pickle

import dask
import dask.array as da
import h5py
import numpy as np
import pytest

from dask_sampling import SamplingError, open_array, take
from tests.arrays import assert_same, positional


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("train/features", data=positional((1000, 8)), chunks=(30, 4))
        file["train/labels"], file["test"], file["count"] = np.arange(9), np.zeros((0, 3)), 5
    return tmp_path / "data.h5"


def test_blocks_are_multiples_of_storage_chunks_within_the_chunk_size(path):
    with dask.config.set({"array.chunk-size": "10kB"}):
        assert open_array(path, "train/features").chunks == ((300, 300, 300, 100), (8,))
        assert open_array(path, "/train/features", chunks=(400, -1)).chunks[0] == (400, 400, 200)


def test_an_unchanged_file_gives_the_same_names(path):
    darr, again = open_array(path, "train/features"), open_array(path, "train/features")
    assert darr.name == again.name != open_array(path, "train/features", chunks=10).name
    assert take(darr, [1, 2]).name == take(again, [1, 2]).name
    others = [
        take(darr, [2, 1]),
        take(darr, [1, 2], axis=1),
        take(darr, [1, 2, 2]),
        take(darr, [1, 2]),
    ]
    assert len({sample.name for sample in others}) == 4


def test_it_combines_with_other_dask_arrays(path):
    darr = open_array(path, "train/features", chunks=300)
    assert_same(
        (darr + da.ones(8, dtype="i4")).sum(0).compute(), (positional((1000, 8)) + 1).sum(0)
    )


def test_an_array_with_no_rows_opens(path):
    assert open_array(path, "test").compute().shape == (0, 3)
    assert take(open_array(path, "test"), []).compute().shape == (0, 3)
    assert take(open_array(path, "test"), [2, 0], axis=1).compute().shape == (0, 2)


@pytest.mark.parametrize(
    ("dataset", "builtin", "message"),
    [
        ("train/feature", KeyError, "no dataset 'train/feature'. It has 'train/features', "),
        ("labels", KeyError, "It has 'train/labels', "),
        ("train", KeyError, "is a group.*'train/"),
        (None, ValueError, "more than one array.*'test'"),
        ("count", ValueError, "'count' in .* is a scalar"),
        (3, TypeError, "dataset must be a name"),
    ],
)
def test_a_wrong_dataset_is_explained(path, dataset, builtin, message):
    with pytest.raises(builtin, match=message) as raised:
        open_array(path, dataset)
    assert isinstance(raised.value, SamplingError)


def test_suggestions_come_from_a_bounded_look(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "many.h5", "w") as file:
        file["features"] = np.arange(3)
        for number in range(1500):
            file[f"a{number}"] = file["features"]
        file["loop"] = file["/"]
    opened, get = [], h5py.Group.get
    monkeypatch.setattr(h5py.Group, "get", lambda *args: opened.append(args) or get(*args))
    open_array(tmp_path / "many.h5", "features")
    assert len(opened) == 1
    with pytest.raises(KeyError, match="It has 'features'"):
        open_array(tmp_path / "many.h5", "feature")
    assert len(opened) < 250


def test_other_mistakes_are_explained(path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.h5"):
        open_array(path.with_name("nothing.h5"))
    with pytest.raises(SamplingError, match="chunks="):
        open_array(path, "train/features", chunks=(1, 2, 3))
    with pytest.raises(TypeError, match="Cannot open a dict"):
        open_array({})


def test_a_file_url_a_home_path_and_an_open_group_work(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    with h5py.File(path) as file:
        for source in (f"file://{path}", "~/data.h5", file):
            assert_same(open_array(source, "train/labels").compute(), np.arange(9))


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_field_names_beyond_latin_1(tmp_path):
    values = positional((9,), [("温度", ">f4"), ("é", "i2")])
    np.save(tmp_path / "table.npy", values)
    assert_same(open_array(tmp_path / "table.npy").compute(), values)


def test_an_assignment_is_seen_by_later_samples(path):
    darr, expected = open_array(path, "train/features"), positional((1000, 8))
    darr[5], expected[5] = -1, -1
    assert_same(take(darr, [4, 5]).compute(), expected[[4, 5]])
    darr = open_array(path, "train/features")
    np.negative(open_array(path, "train/features"), out=darr)
    assert_same(take(darr, [4]).compute(), -expected[[4]])


def test_annotations_are_those_of_the_opening_and_not_of_the_first_use(path):
    plain = open_array(path, "train/features")
    with dask.annotate(retries=3):
        annotated, _ = open_array(path, "train/features"), plain + 1
    assert not plain.dask.layers[plain.name].annotations
    assert annotated.dask.layers[annotated.name].annotations == {"retries": 3}


def test_an_array_that_was_never_used_pickles_and_copies(path):
    for duplicate in (lambda darr: pickle.loads(pickle.dumps(darr)), copy.copy, copy.deepcopy):
        assert_same(duplicate(open_array(path, "train/features")).compute(), positional((1000, 8)))
