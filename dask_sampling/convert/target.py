"""What may happen to the target: being refused, resumed, written in place, or replaced.

A store that replaces another is built beside it, and takes its place once it is whole. Every step
of that can be repeated, so a call that finds it half done finishes it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dask_sampling.convert.ancestors import refuse_consolidated_ancestor
from dask_sampling.convert.folders import Folder, LocalFolder, RemoteFolder, folder_at
from dask_sampling.convert.metadata import in_turns
from dask_sampling.convert.names import ROOT_DOCUMENTS, UNFINISHED
from dask_sampling.convert.workspace import MARKER, Workspace, marker_of
from dask_sampling.errors import ArgumentError, ArgumentTypeError, StorageError, TargetExistsError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

_BESIDE = ".converting"


@dataclass(frozen=True)
class _State:
    """What is at a location."""

    marker: bytes | None
    is_store: bool
    #: Whether it holds something that is neither a store nor a conversion.
    is_foreign: bool

    @classmethod
    def at(cls, location: Location) -> _State:
        with connect(location) as reader:
            if reader.versions([""])[0] is not None:
                return cls(None, is_store=False, is_foreign=True)
            (marker,) = reader.read_whole([MARKER])
            is_store = any(reader.versions(ROOT_DOCUMENTS))
        is_known = marker is not None or is_store or folder_at(location).is_empty(but=UNFINISHED)
        return cls(marker, is_store, is_foreign=not is_known)


@dataclass(frozen=True)
class Target:
    location: Location
    overwrite: bool

    @classmethod
    def of(cls, target: object, *, overwrite: bool) -> Target:
        if not isinstance(target, str | os.PathLike) or not os.fspath(target):
            raise ArgumentTypeError("target must be the path or the URL of the store to make.")
        location = Location.of(target)
        if not location.remote:
            # A link to a store stays a link, to the new store.
            return cls(Location(os.path.realpath(location.url)), bool(overwrite))
        if location.protocols[0] in ("http", "https") or len(location.protocols) > 1:
            raise ArgumentError(
                f"{location.name()} cannot be written to. Pass a path, or the plain URL of a "
                "folder in an object store, such as s3://bucket/name.zarr."
            )
        return cls(replace(location, url=location.url.rstrip("/")), bool(overwrite))

    @property
    def beside(self) -> Location | None:
        """Where a replacement is built. A whole bucket has no such place."""
        path, mark, query = self.location.url.partition("?")
        if not self.location.remote:
            return Location(self.location.url + _BESIDE)
        is_bucket = "/" not in path.partition("://")[2] and not path.startswith("memory:")
        return None if is_bucket else replace(self.location, url=path + _BESIDE + mark + query)

    def refuse_to_hold(self, sources: Iterable[Location]) -> None:
        for source in sources:
            name = source.local_path() or _last_link(source)
            for place in filter(None, (self.location, self.beside)):
                if f"{name}/".startswith(f"{place.name()}/"):
                    raise TargetExistsError(
                        f"{place.name()} is, or holds, the source {source.name()}, which not even "
                        "overwrite=True replaces. Choose another target."
                    )

    def refuse_if_taken(self) -> None:
        """Raise what can be known before the source has been read."""
        refuse_consolidated_ancestor(self.location)
        self._check(_State.at(self.location), None)

    def begin(self, fingerprint: str) -> Workspace:
        """Return where to write: an unfinished store of this very conversion, or an empty one."""
        self._finish_replacing()
        state = _State.at(self.location)
        self._check(state, fingerprint)
        if not state.is_store or state.marker == marker_of(fingerprint):
            return _open(self.location, state, fingerprint)
        if self.beside is None:
            raise TargetExistsError(
                f"{self.location.name()} is a whole bucket, which overwrite=True cannot replace "
                "safely. Empty it, or name a folder in it."
            )
        state = _State.at(self.beside)
        if state.is_foreign or (state.is_store and state.marker is None):
            raise TargetExistsError(
                f"{self.beside.name()} is in the way: overwrite=True builds the new store there. "
                "Move it."
            )
        return _open(self.beside, state, fingerprint)

    def publish(self, workspace: Workspace, documents: Mapping[str, bytes]) -> None:
        """Write the metadata, take the old store's place if there is one, and tidy up."""
        workspace.require_open()
        for batch in in_turns(documents):
            workspace.write({key: documents[key] for key in batch})
        if workspace.location != self.location:
            self._replace_with(workspace.location)
        if (left_over := self._replacement()) is not None:
            _discard(left_over)
        folder = folder_at(self.location)
        # While the marker is there, a later call finishes the tidying.
        for key in (f"{UNFINISHED}/replaced", workspace.scratch, UNFINISHED):
            folder.delete(key)

    def _check(self, state: _State, fingerprint: str | None) -> None:
        name = self.location.name()
        if state.is_foreign:
            raise TargetExistsError(
                f"{name} exists and is not a Zarr store, so not even overwrite=True replaces it. "
                "Choose another target, or remove it."
            )
        if self.overwrite:
            return
        if state.is_store and state.marker is None:
            raise TargetExistsError(f"{name} exists. Pass overwrite=True to replace it.")
        if fingerprint and state.marker not in (None, marker_of(fingerprint)):
            raise TargetExistsError(
                f"{name} holds an unfinished conversion that cannot be resumed, as the source or "
                "the options have changed. Pass overwrite=True to start again."
            )

    def _finish_replacing(self) -> None:
        """Complete a replacement that was interrupted after the old store had been touched."""
        if (new := self._replacement()) is None:
            return
        old = _State.at(self.location)
        touched = old.marker is not None or not (old.is_store or old.is_foreign)
        if touched and _State.at(new).is_store:
            self._replace_with(new)

    def _replacement(self) -> Location | None:
        """Return where a replacement of this store has been begun, if one has."""
        if self.beside is None:
            return None
        try:
            with connect(self.beside) as reader:
                return self.beside if reader.versions([MARKER])[0] else None
        except StorageError:
            # Credentials may reach no further than the target itself.
            if self.overwrite:
                raise
            return None

    def _replace_with(self, new: Location) -> None:
        if not new.remote:
            # Locally the old store moves into the new one's unfinished folder, and goes with that.
            LocalFolder(new).delete(f"{UNFINISHED}/replaced")
            LocalFolder(self.location).rename(f"{new.url}/{UNFINISHED}/replaced")
            LocalFolder(new).rename(self.location.url)
            return
        here, there = RemoteFolder(self.location), RemoteFolder(new)
        here.copy_from(there, [MARKER])
        _empty(self.location)
        for batch in in_turns(_keys(there)):
            here.copy_from(there, batch)


def _last_link(source: Location) -> str:
    """Return the URL that a chain such as ``simplecache::s3://bucket/a.h5`` ends in."""
    name = source.name()
    return name[max(name.rfind(f"{source.protocols[-1]}://"), 0) :]


def _keys(folder: Folder) -> list[str]:
    return [key for key in folder.keys("") if not key.startswith(f"{UNFINISHED}/")]


def _open(location: Location, state: _State, fingerprint: str) -> Workspace:
    workspace = Workspace(location, fingerprint, resuming=state.marker == marker_of(fingerprint))
    folder = folder_at(location)
    if state.marker is not None and not workspace.resuming:
        _empty(location)
        folder.delete(UNFINISHED)
    folder.make(workspace.scratch)
    if not workspace.resuming:
        workspace.write({MARKER: marker_of(fingerprint)})
    return workspace


def _empty(location: Location) -> None:
    """Delete a store's content, its metadata first, so that no array opens without its chunks."""
    folder = folder_at(location)
    for batch in reversed(in_turns(_keys(folder))):
        folder.delete_objects(batch)
    folder.clear(but=UNFINISHED)


def _discard(location: Location) -> None:
    _empty(location)
    folder_at(location).delete("")
