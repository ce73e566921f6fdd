"""Opens HDF5 files without disturbing the caller's handles, and checks the files they refer to."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

import h5py

from dask_sampling.errors import FormatError, MissingFileError, StorageError, import_extra
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged, Reader, Version
from dask_sampling.storage.stream import ReaderStream, collection_paused

#: What h5py raises for a damaged file, or for a feature that it lacks.
H5PY_FAILURES = (OSError, RuntimeError, ValueError, TypeError, KeyError)
# A dataset or a group keeps its file open after the file's own handle has gone.
_HANDLES = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
# The size and modification time of open files, by HDF5's file number, which it never reuses.
_first_seen: IndexCache[tuple[int, int]] = IndexCache(1024)


def open_file(reader: Reader) -> AbstractContextManager[h5py.File]:
    """Open the reader's file for reading, for the length of a ``with`` block."""
    return _open_remote(reader) if reader.location.remote else _shared_files.borrow(reader)


@contextmanager
def _open_remote(reader: Reader) -> Iterator[h5py.File]:
    stream = ReaderStream(reader)
    try:
        with collection_paused(), _opened(reader, lambda: h5py.File(stream, "r")) as file:
            yield file
    finally:
        # If the error stayed in the stream, it would form a reference cycle through HDF5, which
        # crashes the process at exit.
        failure, stream.failure = stream.failure, None
        # HDF5 reports a failed request as a missing object, or as damage.
        if failure is not None:
            raise failure


@dataclass
class _SharedHandle:
    file: h5py.File
    version: Version
    users: int = 0


class _SharedFiles:
    """Shares one handle among all threads that use a local file. The last user closes it.

    With two handles, HDF5 crashes on a struct with a variable-length field once the first closes.
    """

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._handles: dict[tuple[int, int], _SharedHandle] = {}

    @contextmanager
    def borrow(self, reader: Reader) -> Iterator[h5py.File]:
        path = reader.location.url
        version = reader.pinned.get("") or reader.require("")
        try:
            status = os.stat(path)
        except OSError:
            raise reader.missing("") from None
        key, lock, handles = (status.st_dev, status.st_ino), self._lock, self._handles
        with lock:
            if key not in handles:
                handles[key] = _SharedHandle(_opened(reader, lambda: _open_local(path)), version)
            shared = handles[key]
            if shared.version != version and shared.file.mode == "r":
                raise reader.changed("")  # HDF5 would answer from what it cached of the old file
            shared.users += 1
        try:
            yield shared.file
        finally:
            with lock:
                shared.users -= 1
                if not shared.users:
                    handles.pop(key).file.close()

    def held_by_others(self, path: str) -> bool:
        """Tell whether the caller's own code has the file open."""
        with self._lock:
            ours = {shared.file.id.id for shared in self._handles.values()}
            return any(file.id not in ours for file in _open_handles(path))

    def numbers_held_by_others(self) -> frozenset[object]:
        with self._lock:
            ours, numbers = {shared.file.id.id for shared in self._handles.values()}, set()
            for handle in h5py.h5f.get_obj_ids(types=_HANDLES):
                with suppress(*H5PY_FAILURES):
                    if h5py.h5i.get_file_id(handle).id not in ours:
                        numbers.add(handle.fileno)
            return frozenset(numbers)


_shared_files = _SharedFiles()


def files_held_by_others() -> frozenset[object]:
    """Return HDF5's numbers of the files that the caller has open. Numbers are never reused."""
    return _shared_files.numbers_held_by_others()


def _opened(reader: Reader, open_it: Callable[[], h5py.File]) -> h5py.File:
    try:
        return open_it()
    except H5PY_FAILURES as error:
        raise _refusal(reader, error) from error


def _open_local(path: str) -> h5py.File:
    # A file that is open in this process opens again only with the same locking setting.
    for locking in (None, False, "best-effort"):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error) or "match" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


def _refusal(reader: Reader, error: Exception) -> StorageError:
    name = reader.location.name()
    if isinstance(error, FileNotFoundError):
        return reader.missing("")
    if isinstance(error, BlockingIOError) or "open for write" in str(error):
        return StorageError(
            f"{name} is open for writing in another process; close it there. {error}"
        )
    return FormatError(f"{name} cannot be opened as HDF5, and may be truncated or corrupt: {error}")


def path_of(file: h5py.File) -> str | None:
    """Return the absolute path of a file with the default driver, if it is still there."""
    if file.driver != "sec2" or (file.swmr_mode and file.mode == "r"):
        return None
    descriptor = file.id.get_vfd_handle()
    # A relative name may date from another working directory.
    for name in (file.filename, f"/proc/self/fd/{descriptor}"):
        with suppress(OSError):
            path = os.path.realpath(name)
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return path
    return None


def is_open_for_writing(path: str) -> bool:
    """Tell whether this process may hold data of the file that has not reached the disk."""
    return bool(_open_handles(path, h5py.h5f.ACC_RDWR))


def refuse_stale_handle(path: str) -> None:
    """Raise if HDF5 would describe a file that has changed from what it cached earlier."""
    if _shared_files.held_by_others(path) and not is_open_for_writing(path):
        raise FileChanged(
            f"{path} has changed while h5py has it open. Close it, and open it again."
        )


def refuse_if_rewritten(file: h5py.File, path: str) -> None:
    """Raise if a file has been rewritten since the caller's own code opened it with h5py.

    HDF5 does not tell when it opened a file. So the file is compared with the size that HDF5
    remembers, and with the size and time that it had when this library first saw it open.
    """
    with suppress(FileNotFoundError):
        status = os.stat(path)
        now = status.st_size, status.st_mtime_ns
        first = _first_seen.get(file.id.fileno, lambda: now)
        if first != now or file.id.get_filesize() != status.st_size:
            refuse_stale_handle(path)


def _open_handles(path: str, intent: int = 0) -> list[h5py.h5f.FileID]:
    found = []
    for handle in h5py.h5f.get_obj_ids(types=_HANDLES):
        # Another thread may close a handle meanwhile, and some drivers have no descriptor.
        with suppress(*H5PY_FAILURES):
            file = h5py.h5i.get_file_id(handle)
            fits = file.get_intent() & intent == intent
            if fits and os.path.samestat(os.fstat(file.get_vfd_handle()), os.stat(path)):
                found.append(file)
    return found


def require_filters(dataset: h5py.Dataset, name: str) -> None:
    """Make sure that h5py can decode a dataset, loading ``hdf5plugin`` if it takes that."""
    creation = dataset.id.get_create_plist()
    for index in range(creation.get_nfilters()):
        number, _, _, label = creation.get_filter(index)
        if h5py.h5z.filter_avail(number):
            continue
        described = f"HDF5 filter {number} ({label.decode(errors='replace')[:40] or 'unnamed'})"
        import_extra("hdf5plugin", extra="hdf5plugin", purpose=f"Reading {name}, with {described},")
        if not h5py.h5z.filter_avail(number):
            raise FormatError(
                f"{name} uses {described}, which neither h5py nor hdf5plugin provides. Put the "
                "filter on HDF5_PLUGIN_PATH, or rewrite the file with gzip."
            )


@dataclass(frozen=True)
class OtherFiles:
    """The other files that hold a virtual or external dataset's values, and their versions.

    ``directory`` is the working directory at opening, if any file was found relative to it.
    """

    versions: dict[str, Version]
    directory: str | None = None
    #: The file names in the dataset for which no file was found.
    missing: tuple[str, ...] = ()
    #: The path that was found for each of the other names.
    paths: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: h5py.Dataset, path: str) -> OtherFiles | None:
        """Return ``None`` for a dataset that keeps its values in its own file."""
        if dataset.is_virtual:
            creation = dataset.id.get_create_plist()
            names = {creation.get_virtual_filename(i) for i in range(creation.get_virtual_count())}
            folders = _folders_of_sources(path)
            # A dot is the file itself, and a percent sign starts a pattern.
            places: dict[str, Iterable[str]] = {
                name: _places_of_source(name, folders)
                for name in sorted(names)
                if name != "." and "%" not in name
            }
        elif dataset.external:
            places = {name: [name] for name in (os.fsdecode(each[0]) for each in dataset.external)}
        else:
            return None
        found = {name: next(filter(os.path.isfile, each), "") for name, each in places.items()}
        locations, versions = {name: Location.of(at) for name, at in found.items() if at}, {}
        for location in locations.values():
            wait_out_clock_tick(location.url)
            versions[location.url] = LocalReader(location).require("")
        directory = None if all(os.path.isabs(found[name]) for name in locations) else os.getcwd()
        missing = tuple(name for name in found if not found[name])
        return cls(versions, directory, missing, {name: at.url for name, at in locations.items()})

    @contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        """Raise after a read, or in place of its error, if the files are not what they were."""
        try:
            yield
        finally:
            self._require_unchanged(name)

    def _require_unchanged(self, name: str) -> None:
        if self.directory not in (None, os.getcwd()):
            raise StorageError(
                f"{name} keeps values in files that HDF5 looks for in the working directory. "
                f"Read it from {self.directory}, where it was opened."
            )
        for path, version in self.versions.items():
            (current,) = LocalReader(Location(path)).versions([""])
            if current is None:
                raise MissingFileError(f"{path}, which holds values of {name}, has gone.")
            if current != version:
                raise StorageError(
                    f"{path}, which holds values of {name}, has changed. Open it again."
                )


def path_of_source(name: str, virtual_path: str) -> str | None:
    """Return the file that a virtual dataset's mapping names, if HDF5 would find it."""
    if name == ".":
        return virtual_path
    return next(
        filter(os.path.isfile, _places_of_source(name, _folders_of_sources(virtual_path))), None
    )


def _folders_of_sources(path: str) -> list[str]:
    """Return where HDF5 looks for the sources of a virtual dataset in ``path``, in its order."""
    beside = os.path.dirname(path)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", beside).split(os.pathsep)
    return [*filter(None, prefixes), beside, "", os.path.dirname(os.path.realpath(path))]


def _places_of_source(name: str, folders: list[str]) -> Iterator[str]:
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    yield from (os.path.join(folder, name) for folder in folders)
