"""Writing, listing and deleting objects, in a local folder or below a URL."""

from __future__ import annotations

import os
import posixpath
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.storage.location import Location

_REQUESTS_AT_ONCE = 16


class FolderError(StorageError):
    """The file system refused an operation. ``__cause__`` is the original error."""


class Folder(ABC):
    """Keys name the objects below ``location``. A failed listing raises, and is never empty."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def is_empty(self, but: str) -> bool:
        """Tell whether nothing is here, apart from the entry named ``but``."""

    @abstractmethod
    def write(self, contents: Mapping[str, bytes], scratch: str) -> None:
        """Write objects, each whole or not at all. ``scratch`` is an existing folder for drafts."""

    @abstractmethod
    def make(self, key: str) -> None:
        """Make a folder, where the storage has such things."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, or a folder and all below it, if it exists."""

    @abstractmethod
    def keys(self, below: str) -> list[str]:
        """Return the keys of all the objects below a key."""

    @abstractmethod
    def delete_objects(self, keys: Iterable[str]) -> None: ...

    @abstractmethod
    def clear(self, but: str) -> None:
        """Delete everything, apart from the entry named ``but``."""

    def sync(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Flush these objects to disk. Remote storage needs no such step."""


def sync_to_disk(top: str, files: Iterable[str]) -> None:
    """Flush files and their parent folders, up to the parent of ``top``."""
    paths = {top, os.path.dirname(top)}
    for path in files:
        while path not in paths:
            paths.add(path)
            path = os.path.dirname(path)
    # Flush in parallel, as a journalling file system then commits many files at once.
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(_flush, paths))


def _flush(path: str) -> None:
    is_folder = os.path.isdir(path)
    # Windows, and some network file systems, cannot flush a folder.
    with suppress(*[OSError] * is_folder):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def folder_at(location: Location) -> Folder:
    return RemoteFolder(location) if location.remote else LocalFolder(location)


class LocalFolder(Folder):
    def is_empty(self, but: str) -> bool:
        return set(self._names()) <= {but}

    def write(self, contents: Mapping[str, bytes], scratch: str) -> None:
        draft = self._path(f"{scratch}/{uuid.uuid4().hex}.draft")
        for key, content in contents.items():
            with self._failing(key, "written"):
                try:
                    with open(draft, "wb") as file:
                        file.write(content)
                    self._move(draft, self._path(key))
                except BaseException:
                    with suppress(OSError):
                        os.unlink(draft)
                    raise

    def make(self, key: str) -> None:
        with self._failing("", "written"):
            os.makedirs(self._path(key), exist_ok=True)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._failing(key, "deleted"), suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def clear(self, but: str) -> None:
        for name in self._names():
            if name != but:
                self.delete(name)

    def keys(self, below: str) -> list[str]:
        return [
            os.path.relpath(os.path.join(parent, name), self.location.url).replace(os.sep, "/")
            for parent, _, names in os.walk(self._path(below))
            for name in names
        ]

    def delete_objects(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.delete(key)

    def sync(self, keys: Iterable[str]) -> None:
        with self._failing("", "written"):
            sync_to_disk(self.location.url, map(self._path, keys))

    def rename(self, path: str) -> None:
        """Move the folder itself, or a file at its place, if it exists."""
        if os.path.lexists(self.location.url):
            with self._failing("", "renamed"):
                os.replace(self.location.url, path)

    def _names(self) -> list[str]:
        with self._failing("", "listed"), suppress(FileNotFoundError):
            return os.listdir(self.location.url)
        return []

    def _path(self, key: str) -> str:
        return f"{self.location.url}/{key}" if key else self.location.url

    @staticmethod
    def _move(old: str, new: str) -> None:
        try:
            os.replace(old, new)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(new), exist_ok=True)
            os.replace(old, new)

    @contextmanager
    def _failing(self, key: str, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderError(
                f"{self.location.name(key)} cannot be {verb}: {error.strerror or error}. Once that "
                "is put right, the same call resumes."
            ) from error


class RemoteFolder(Folder):
    """Objects are named one by one, as fsspec's bulk calls would read a ``*`` as a pattern."""

    def __init__(self, location: Location) -> None:
        from dask_sampling.storage.remote.filesystems import filesystem_of

        super().__init__(location)
        self._fs, root = filesystem_of(location)
        self._root = root.rstrip("/")

    def is_empty(self, but: str) -> bool:
        def holds_more() -> bool:
            # Some servers go on listing a folder whose objects have all been deleted.
            return any(
                name and not f"{parent}/".startswith(self._path(f"{but}/"))
                for parent, _, names in self._fs.walk(self._root, on_error="raise")
                for name in names
            )

        with suppress(MissingFileError):
            return not self._call("", "listed", holds_more)
        return True

    def write(self, contents: Mapping[str, bytes], scratch: str) -> None:
        def put(key: str) -> None:
            self._make(posixpath.dirname(key))
            self._fs.pipe_file(self._path(key), contents[key])

        self._each(contents, "written", put)

    def make(self, key: str) -> None:
        self._call(key, "written", lambda: self._make(key))

    def delete(self, key: str) -> None:
        self.delete_objects(self.keys(key))

    def clear(self, but: str) -> None:
        self.delete_objects([key for key in self.keys("") if not key.startswith(f"{but}/")])

    def keys(self, below: str) -> list[str]:
        with suppress(MissingFileError):
            paths = self._call(below, "listed", lambda: self._fs.find(self._path(below)))
            return [path[len(self._root) + 1 :] for path in paths]
        return []

    def copy_from(self, other: RemoteFolder, keys: Iterable[str]) -> None:
        """Copy objects within the server."""

        def copy(key: str) -> None:
            self._make(posixpath.dirname(key))
            self._fs.cp_file(other._path(key), self._path(key))

        self._each(keys, "written", copy)

    def delete_objects(self, keys: Iterable[str]) -> None:
        def remove(key: str) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._path(key))

        self._each(keys, "deleted", remove)

    def _make(self, key: str) -> None:
        # The asynchronous file systems are object stores, where makedirs would create a bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(key), exist_ok=True)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _each(self, keys: Iterable[str], verb: str, action: Callable[[str], None]) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE if self._fs.async_impl else 1) as pool:
            list(pool.map(lambda key: self._call(key, verb, lambda: action(key)), keys))

    def _call(self, key: str, verb: str, action: Callable[[], Any]) -> Any:
        from dask_sampling.storage.remote.failures import retried

        return retried(self.location, action, key=key, verb=verb)
