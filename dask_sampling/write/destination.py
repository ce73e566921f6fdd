"""Where an output goes: whether it may be written there, and how it takes the place of an old one.

A replacement is built beside the old output, and is swapped in once it is whole.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from pathlib import Path

from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    MissingFileError,
    SamplingError,
    StorageError,
    TargetExistsError,
)
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, without_credentials
from dask_sampling.storage.unfinished import MARKER, UNFINISHED
from dask_sampling.write.folders import (
    Folder,
    FolderError,
    LocalFolder,
    RemoteFolder,
    folder_at,
    sync_to_disk,
)
from dask_sampling.write.zarr_metadata import ROOT_DOCUMENTS, in_turns

OVERWRITE = Argument("overwrite", "True")

_BESIDE = ".converting"


class Found(Enum):
    NOTHING = auto()
    EMPTY_FOLDER = auto()
    FILE = auto()
    STORE = auto()
    #: A conversion that has not yet written its root's metadata.
    BEGUN_STORE = auto()
    SOMETHING_ELSE = auto()


@dataclass(frozen=True)
class Occupant:
    """What is at a location, and the content of its ``MARKER`` if it has one."""

    kind: Found
    marker: bytes | None = None

    @classmethod
    def at(cls, location: Location) -> Occupant:
        path, is_local = location.url, not location.remote
        if is_local and not os.path.isdir(path):
            if os.path.isfile(path):
                return cls(Found.FILE)
            return cls(Found.SOMETHING_ELSE if os.path.lexists(path) else Found.NOTHING)
        with connect(location) as reader:
            if reader.versions([""])[0] is not None:
                return cls(Found.FILE)
            (marker,) = reader.read_whole([MARKER])
            if any(reader.versions(ROOT_DOCUMENTS)):
                return cls(Found.STORE, marker)
        if marker is not None:
            return cls(Found.BEGUN_STORE, marker)
        if not folder_at(location).is_empty(but=UNFINISHED):
            return cls(Found.SOMETHING_ELSE)
        if not is_local:
            return cls(Found.NOTHING)
        return cls(Found.BEGUN_STORE if os.listdir(path) else Found.EMPTY_FOLDER)

    @property
    def is_store(self) -> bool:
        return self.kind is Found.STORE

    @property
    def is_finished_store(self) -> bool:
        return self.is_store and self.marker is None

    @property
    def is_foreign(self) -> bool:
        """Whether it is something that no conversion could have left."""
        return self.kind in (Found.FILE, Found.SOMETHING_ELSE)


@dataclass(frozen=True)
class Destination:
    """The place of an output. A local one has its links resolved, so a link stays a link.

    A ``resumable`` output is a store that keeps what an interrupted call wrote. It moves into an
    empty folder unasked, and never replaces a file. Any other is local, and is written by `draft`.
    """

    location: Location
    overwrite: bool
    is_zarr: bool
    resumable: bool

    @classmethod
    def of(cls, target: object, *, overwrite: bool, is_zarr: bool, resumable: bool) -> Destination:
        if not isinstance(target, str | os.PathLike) or not os.fspath(target):
            wanted = "the path or the URL of the store" if resumable else "the path of the file"
            raise ArgumentTypeError(f"target must be {wanted} to make.")
        location = Location.of(target)
        if not location.remote:
            location = Location(os.path.realpath(location.url))
        elif not resumable:
            raise ArgumentError(f"{location.name()} is a URL. Save to a local path, and upload it.")
        elif location.protocols[0] in ("http", "https") or len(location.protocols) > 1:
            raise ArgumentError(
                f"{location.name()} cannot be written to. Pass a path, or the plain URL of a "
                "folder in an object store, such as s3://bucket/name.zarr."
            )
        else:
            location = replace(location, url=location.url.rstrip("/"))
        return cls(location, bool(overwrite), is_zarr, resumable)

    @property
    def beside(self) -> Location | None:
        """Where a resumable output's replacement is built. A whole bucket has no such place."""
        if not self.resumable:
            return None
        if not self.location.remote:
            return Location(self.location.url + _BESIDE)
        path, mark, query = self.location.url.partition("?")
        is_bucket = "/" not in path.partition("://")[2] and not path.startswith("memory:")
        return None if is_bucket else replace(self.location, url=path + _BESIDE + mark + query)

    def check(self, inputs: Iterable[Location]) -> None:
        """Refuse an output that cannot or may not be written, before any work is done."""
        self.refuse_to_change(inputs)
        parent = os.path.dirname(self.location.url)
        if not (self.resumable or os.path.isdir(parent)):
            raise MissingFileError(f"The folder {parent} does not exist. Make it first.")
        if self.is_zarr:
            _refuse_consolidated_ancestor(self.location)
        self.require_free()

    def refuse_to_change(self, inputs: Iterable[Location]) -> None:
        for source, place in product(inputs, filter(None, (self.location, self.beside))):
            if relation := _overlap(place, source):
                raise TargetExistsError(
                    Message(
                        f"{place.name()} {relation} the source {source.name()}. Writing there "
                        "would change the input, which not even ",
                        OVERWRITE,
                        " allows. Choose another path.",
                    )
                )

    def require_free(self) -> Occupant:
        """Return what is there now, if the output may take its place."""
        found, name = Occupant.at(self.location), self.location.name()
        if self.resumable:
            never, taken = found.is_foreign, found.is_finished_store
        else:
            never = found.kind in (Found.BEGUN_STORE, Found.SOMETHING_ELSE)
            taken = found.kind is not Found.NOTHING
        if never:
            what = "not a Zarr store" if self.resumable else "neither a file nor a Zarr store"
            raise TargetExistsError(
                Message(
                    f"{name} exists and is {what}, so not even ",
                    OVERWRITE,
                    " replaces it. Choose another path, or remove it.",
                )
            )
        if taken and not self.overwrite:
            raise TargetExistsError(Message(f"{name} exists. Pass ", OVERWRITE, " to replace it."))
        return found

    def swap_in(self, new: Location, aside: str) -> None:
        """Put a whole output in this place. A local old one that is in the way goes to ``aside``.

        After an interruption, this can be called again.
        """
        if new.remote:
            # An object store has no rename. The marker tells a later call to finish the copy.
            here, there = RemoteFolder(self.location), RemoteFolder(new)
            here.copy_from(there, [MARKER])
            empty_store(self.location)
            for batch in in_turns(_content_keys(there)):
                here.copy_from(there, batch)
            return
        path = self.location.url
        try:
            # No rename replaces a folder, or puts one in the place of a file.
            if os.path.isdir(path) or os.path.isdir(new.url):
                LocalFolder(self.location).rename(aside)
            LocalFolder(new).rename(path)
        finally:
            if not os.path.lexists(path):
                LocalFolder(Location(aside)).rename(path)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a path in a hidden folder beside the output, and swap in what is written there."""
        path = self.location.url
        try:
            folder = Path(tempfile.mkdtemp(".partial", ".dask-sampling-", os.path.dirname(path)))
            try:
                yield folder / "new"
                # The bytes go to the disk before the name, or a power cut could leave it empty.
                sync_to_disk(str(folder / "new"), map(str, (folder / "new").rglob("*")))
                if not self._link(folder / "new"):
                    self.require_free()
                    self.swap_in(Location(str(folder / "new")), str(folder / "old"))
                sync_to_disk(path, [])
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        except FolderError as error:
            raise _not_saved(path, error.__cause__) from error
        except SamplingError:
            raise
        except (OSError, RuntimeError) as error:  # h5py has both for a full disk.
            raise _not_saved(path, error) from error

    def _link(self, new: Path) -> bool:
        """Unlike a rename, a link fails if another program has made the file meanwhile."""
        if new.is_file() and not self.overwrite:
            with suppress(OSError):
                os.link(new, self.location.url)
                return True
        return False


def _not_saved(path: str, error: BaseException | None) -> StorageError:
    cause = os.strerror(code) if (code := getattr(error, "errno", None)) else error
    return StorageError(f"{path} was not saved: {cause}.")


def empty_store(location: Location) -> None:
    """Delete a store's content, its metadata first, so that no array opens without its chunks."""
    folder = folder_at(location)
    for batch in reversed(in_turns(_content_keys(folder))):
        folder.delete_objects(batch)
    folder.clear(but=UNFINISHED)


def _content_keys(folder: Folder) -> list[str]:
    return [key for key in folder.keys("") if not key.startswith(f"{UNFINISHED}/")]


def _overlap(place: Location, source: Location) -> str | None:
    """Say how a place and a source share files, if they do."""
    path = source.local_path()
    if f"{path or without_credentials(source.last_link)}/".startswith(f"{place.name()}/"):
        return "is, or holds,"
    if path is None or place.remote:
        return None
    if lies_in(Path(path), Path(place.url)):
        return "is, or holds,"
    return "lies inside" if lies_in(Path(place.url), Path(path)) else None


def lies_in(inner: Path, outer: Path) -> bool:
    """Tell whether a path is another or lies in it, whatever links or letter case hide that."""
    return outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))


def _refuse_consolidated_ancestor(target: Location) -> None:
    """zarr trusts consolidated metadata, and would decode the new chunks as the old array's."""
    for parent in _parents(target):
        try:
            with connect(parent) as reader:
                listing, group = reader.versions([".zmetadata", ".zgroup"])
                (document,) = reader.read_whole(["zarr.json"])
        except StorageError:  # Credentials may reach no further than the target itself.
            return
        if listing is not None or _is_consolidated(document):
            raise ArgumentError(
                f"{target.name()} lies inside the Zarr store {parent.name()}, whose consolidated "
                "metadata would no longer match it. Choose a path outside that store. If you then "
                "move the result in, call zarr.consolidate_metadata on the store."
            )
        if group is None and document is None:
            return


def _parents(location: Location) -> Iterator[Location]:
    if not location.remote:
        path = location.url
        while path != (path := os.path.dirname(path)):
            yield Location(path)
        return
    address, mark, query = location.url.partition("?")
    while "/" in address.partition("://")[2].strip("/"):
        address = address.rpartition("/")[0]
        yield replace(location, url=address + mark + query)


def _is_consolidated(document: bytes | None) -> bool:
    try:
        return bool(json.loads(document or b"{}").get("consolidated_metadata"))
    except (ValueError, AttributeError):
        return False
