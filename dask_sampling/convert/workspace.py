"""A store while it is being written, with the marker and receipts that let a later call resume.

The marker is a file that says which conversion is under way. A receipt lists what one task wrote.

Chunks go straight to their final keys, and the metadata comes last. Until then nothing opens, so a
new store needs no rename. Every step of replacing an old store can be repeated, so a later call can
finish a replacement that was interrupted.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from dask_sampling.errors import Message, StorageError, TargetExistsError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.unfinished import MARKER, UNFINISHED
from dask_sampling.write.destination import (
    OVERWRITE,
    Destination,
    Occupant,
    empty_store,
)
from dask_sampling.write.folders import folder_at
from dask_sampling.write.zarr_metadata import in_turns

#: Raise it when stores change in a way that a reader must know about.
FORMAT_VERSION = 1
_REPLACED = f"{UNFINISHED}/replaced"
#: The size of each object that a task wrote, by the array's path and then by key.
ObjectSizes = dict[str, dict[str, int]]


def _marker_of(fingerprint: str) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, "fingerprint": fingerprint}).encode()


@dataclass(frozen=True)
class Workspace:
    """``fingerprint`` names the source's version and everything that decides the stored bytes."""

    location: Location
    fingerprint: str
    resuming: bool

    @property
    def scratch(self) -> str:
        return f"{UNFINISHED}/{self.fingerprint}"

    def require_open(self) -> None:
        """Check for the marker, or a worker might write chunks to a disk that only it can see."""
        with connect(self.location) as reader:
            (marker,) = reader.read_whole([MARKER])
        if marker != _marker_of(self.fingerprint):
            raise StorageError(
                f"The conversion in {self.location.name()} has been removed or replaced, or this "
                "process cannot see it: every worker of a cluster needs the target at the same "
                "path, or a URL."
            )

    def write(self, contents: Mapping[str, bytes]) -> None:
        if contents:
            folder_at(self.location).write(contents, self.scratch)

    def write_receipt(self, name: str, sizes: ObjectSizes) -> None:
        self.write({f"{self.scratch}/{name}.json": json.dumps(sizes).encode()})

    def read_receipt(self, name: str) -> ObjectSizes | None:
        """Return an earlier call's receipt, if all of its objects are still there at full size."""
        if not self.resuming:
            return None
        with connect(self.location) as reader:
            (receipt,) = reader.read_whole([f"{self.scratch}/{name}.json"])
            try:
                sizes: ObjectSizes = json.loads(receipt or b"")
            except ValueError:
                return None
            expected = {key: size for own in sizes.values() for key, size in own.items()}
            found = [version and version.size for version in reader.versions(list(expected))]
        return sizes if found == list(expected.values()) else None


def begin(target: Destination, fingerprint: str, *, can_resume: bool) -> Workspace:
    """Return where to write: an unfinished store of this very conversion, or an empty one."""
    _finish_replacing(target)
    found, name, marker = target.require_free(), target.location.name(), _marker_of(fingerprint)
    if not target.overwrite and found.marker not in (None, marker):
        raise TargetExistsError(
            Message(
                f"{name} holds an unfinished conversion that cannot be resumed, as the source, "
                "the options or this package's layout have changed. Pass ",
                OVERWRITE,
                " to start again.",
            )
        )
    if not found.is_store or found.marker == marker:
        return _open(target.location, found, fingerprint, can_resume)
    if target.beside is None:
        raise TargetExistsError(
            Message(
                f"{name} is a whole bucket, which ",
                OVERWRITE,
                " cannot replace safely. Empty it, or name a folder in it.",
            )
        )
    found = Occupant.at(target.beside)
    if found.is_foreign or found.is_finished_store:
        raise TargetExistsError(
            Message(
                f"{target.beside.name()} is in the way: ",
                OVERWRITE,
                " builds the new store there. Move it.",
            )
        )
    return _open(target.beside, found, fingerprint, can_resume)


def publish(target: Destination, workspace: Workspace, documents: Mapping[str, bytes]) -> None:
    """Write the metadata, replace the old store if there is one, and delete the receipts."""
    workspace.require_open()
    built = folder_at(workspace.location)
    # After a power cut, no metadata may be on the disk without the chunks that it describes.
    built.sync(key for key in built.keys("") if not key.startswith(f"{UNFINISHED}/"))
    for batch in in_turns(documents):
        workspace.write({key: documents[key] for key in batch})
    built.sync(documents)
    if workspace.location != target.location:
        _replace(target, workspace.location)
    if (left_over := _replacement(target)) is not None:
        empty_store(left_over)
        folder_at(left_over).delete("")
    folder = folder_at(target.location)
    # The marker goes last, so that a later call can finish an interrupted clean-up.
    for key in (_REPLACED, workspace.scratch, UNFINISHED):
        folder.delete(key)
    folder.sync([])


def _open(location: Location, found: Occupant, fingerprint: str, can_resume: bool) -> Workspace:
    resuming = can_resume and found.marker == _marker_of(fingerprint)
    workspace = Workspace(location, fingerprint, resuming)
    folder = folder_at(location)
    if found.marker is not None and not workspace.resuming:
        empty_store(location)
        folder.delete(UNFINISHED)
    folder.make(workspace.scratch)
    if not workspace.resuming:
        workspace.write({MARKER: _marker_of(fingerprint)})
    return workspace


def _finish_replacing(target: Destination) -> None:
    """Complete a replacement that was interrupted after the old store had been touched."""
    if (new := _replacement(target)) is None:
        return
    old = Occupant.at(target.location)
    if not (old.is_finished_store or old.is_foreign) and Occupant.at(new).is_store:
        _replace(target, new)


def _replacement(target: Destination) -> Location | None:
    """Return where a replacement of the store has been begun, if one has."""
    if target.beside is None:
        return None
    try:
        with connect(target.beside) as reader:
            return target.beside if reader.versions([MARKER])[0] else None
    except StorageError:
        # The credentials may allow access to the target alone.
        if target.overwrite:
            raise
        return None


def _replace(target: Destination, new: Location) -> None:
    # A local old store is moved into the new one's unfinished folder, and is deleted with it.
    if not new.remote:
        folder_at(new).delete(_REPLACED)
    target.swap_in(new, aside=f"{new.url}/{_REPLACED}")
