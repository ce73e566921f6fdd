"""A caller's own zarr store as the source."""

import pickle
import threading

import fsspec
import numpy as np
import pytest
import zarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

from dask_sampling import explain, open_array, read_labels, take
from tests.arrays import assert_same, positional

VALUES, ROWS = positional((400, 10)), [399, 0, 210, 210, 55]
LAYOUTS = {
    "chunks": {},
    "shards": {"shards": (100, 10)},
    "library": {"compressors": [zarr.codecs.ZstdCodec(level=1)] * 2},
}
#: Rows 200 to 299 are never written.
EXPECTED = np.where((np.arange(400) // 100 == 2)[:, None], 7, VALUES).astype(VALUES.dtype)


def fill(store, layouts=LAYOUTS):
    group = zarr.open_group(store, mode="w")
    for name in layouts:
        options = {"chunks": (50, 10), "fill_value": 7, **LAYOUTS[name]}
        group.create_array(name, data=EXPECTED, **options)
    return store


def icechunk_session(folder):
    icechunk = pytest.importorskip("icechunk")
    local = folder and icechunk.local_filesystem_storage(str(folder))
    repository = icechunk.Repository.create(local or icechunk.in_memory_storage())
    session = repository.writable_session("main")
    fill(session.store)
    return repository, session


def committed(folder):
    repository, session = icechunk_session(folder)
    session.commit("Add arrays")
    return repository.readonly_session("main").store


def obstore_at(folder):
    return ObjectStore(pytest.importorskip("obstore.store").LocalStore(folder))


def zipped(folder):
    with ZipStore(folder / "a.zip", mode="w") as store:
        return fill(store)


class Locked(WrapperStore):
    """Does not pickle."""

    def __init__(self, store):
        super().__init__(store)
        self.lock = threading.Lock()


#: How to make each kind, and whether workers read it themselves.
STORES = {
    "local": (lambda folder: fill(LocalStore(folder)), True),
    "zip": (zipped, True),
    "memory": (lambda folder: fill(MemoryStore()), False),
    "wrapper": (lambda folder: WrapperStore(fill(LocalStore(folder))), True),
    "locked": (lambda folder: Locked(fill(LocalStore(folder))), False),
    "obstore": (lambda folder: fill(obstore_at(folder)), True),
    "icechunk": (committed, True),
    "icechunk-in-memory": (lambda folder: committed(None), False),
    "icechunk-uncommitted": (lambda folder: icechunk_session(folder)[1].store, None),
}


@pytest.mark.parametrize("kind", STORES)
def test_a_store_is_sampled_here_and_on_a_cluster(kind, cluster, tmp_path):
    make, travels = STORES[kind]
    store = make(tmp_path)
    for name in LAYOUTS:
        darr = open_array(store, name)
        planned = take(darr, ROWS, parallelism=2)
        assert_same(planned.compute(scheduler="threads"), EXPECTED[ROWS])
        assert_same(planned.compute(), EXPECTED[ROWS])
    if travels:
        assert_same(darr.compute(), EXPECTED)
    if travels is not None:
        assert (b"_AlreadyRead" not in pickle.dumps(dict(planned.dask))) == travels
    assert explain(take(open_array(store, "chunks"), ROWS)).reason is None
    with pytest.raises(LookupError, match=r"no dataset 'chunk'.*chunks"):
        open_array(store, "chunk")


def test_obstore_fetches_the_index_and_the_chunk_of_a_shard(s3):
    options = {"access_key_id": s3.options["key"], "secret_access_key": s3.options["secret"]}
    options |= {"endpoint": s3.endpoint, "client_options": {"allow_http": True}}
    store = fill(ObjectStore(pytest.importorskip("obstore.store").from_url(s3.url(), **options)))
    planned = take(open_array(store, "shards"), [5])
    assert_same(planned.compute(), EXPECTED[[5]])
    (task,) = explain(planned, analyze=True).tasks
    metadata, shard = (s3.fs.size(s3.url(f"shards/{key}")) for key in ("zarr.json", "c/0/0"))
    assert task.exec_stats.bytes_read - metadata < 0.7 * shard


def test_a_store_whose_connections_belong_to_zarr_is_read(http_server, tmp_path):
    fill(LocalStore(tmp_path / "store"))
    store = WrapperStore(FsspecStore.from_url(http_server.url("store"), read_only=True))
    assert_same(zarr.open_array(store, path="chunks", mode="r")[:5], EXPECTED[:5])
    darr = open_array(store, "chunks")
    assert_same(take(darr, ROWS).compute(), EXPECTED[ROWS])
    http_server.fault = lambda seen: 403 if "/c/" in seen.path else None
    with pytest.raises(OSError, match="403"):
        take(darr, ROWS).compute()


def test_a_store_is_read_where_zarrs_event_loop_cannot_be_found(tmp_path, monkeypatch):
    store = WrapperStore(fill(LocalStore(tmp_path)))
    monkeypatch.delattr("zarr.core.sync.sync")
    assert_same(take(open_array(store, "shards"), ROWS).compute(), EXPECTED[ROWS])


def test_a_store_may_be_an_array_or_hold_labels_or_be_one_of_several():
    store = MemoryStore()
    zarr.create_array(store, data=np.arange(6) % 2)
    assert open_array([store, store]).compute().tolist() == [0, 1] * 6
    assert np.asarray(read_labels(store)).tolist() == [0, 1] * 3
    inside = zarr.open_array(fill(MemoryStore(), ["chunks"]), path="chunks").store_path
    assert_same(open_array(inside).compute(), EXPECTED)


def test_an_array_that_is_replaced_or_removed_is_noticed():
    store = MemoryStore()
    zarr.create_array(store, data=VALUES, chunks=(50, 10))
    planned = take(open_array(store), ROWS)
    zarr.create_array(store, data=-VALUES, chunks=(20, 10), overwrite=True)
    assert_same(planned.compute(), -VALUES[ROWS])
    zarr.open_group(store, mode="w")
    with pytest.raises(OSError, match="store://MemoryStore has been removed"):
        planned.compute()


def test_a_zip_store_is_never_emptied(cluster, tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        fill(store, ["chunks"])
        with pytest.raises(OSError, match="Close it first"):
            open_array(store)
        wrapped = open_array(WrapperStore(store), "chunks")
        assert_same(take(wrapped, ROWS).compute(), EXPECTED[ROWS])
    assert_same(open_array(store).compute(), EXPECTED)


def test_a_percent_sign_in_the_path_of_a_store_is_no_escape(tmp_path):
    for name, values in [("a b", -VALUES), ("a%20b", VALUES)]:
        zarr.create_array(tmp_path / name, data=values)
    mapper = fsspec.get_mapper(str(tmp_path / "a%20b"))
    assert_same(open_array(FsspecStore.from_mapper(mapper)).compute(), VALUES)
