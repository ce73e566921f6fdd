"""A store while it is being written: its marker, and the receipts that let a later call resume.

Chunks go straight to their final keys, and the metadata comes last. Until then nothing opens, so
no rename is needed, which an object store does not have.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from dask_sampling.convert.folders import folder_at
from dask_sampling.convert.metadata import FORMAT_VERSION
from dask_sampling.convert.names import UNFINISHED
from dask_sampling.errors import StorageError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

MARKER = f"{UNFINISHED}/conversion.json"
#: The size of each object that a task wrote, by the array's path and then by key.
Sizes = dict[str, dict[str, int]]


def marker_of(fingerprint: str) -> bytes:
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
        """A worker with a disk of its own would otherwise write chunks that nobody ever sees."""
        with connect(self.location) as reader:
            (marker,) = reader.read_whole([MARKER])
        if marker != marker_of(self.fingerprint):
            raise StorageError(
                f"The conversion in {self.location.name()} has been removed or replaced, or this "
                "process cannot see it: every worker of a cluster needs the target at the same "
                "path, or a URL."
            )

    def write(self, contents: Mapping[str, bytes]) -> None:
        if contents:
            folder_at(self.location).write(contents, self.scratch)

    def leave_receipt(self, name: str, sizes: Sizes) -> None:
        self.write({f"{self.scratch}/{name}.json": json.dumps(sizes).encode()})

    def redeem(self, name: str) -> Sizes | None:
        """Return an earlier call's receipt, if all of its objects are still there at full size."""
        if not self.resuming:
            return None
        with connect(self.location) as reader:
            (receipt,) = reader.read_whole([f"{self.scratch}/{name}.json"])
            try:
                sizes: Sizes = json.loads(receipt or b"")
            except ValueError:
                return None
            expected = {key: size for own in sizes.values() for key, size in own.items()}
            found = [version and version.size for version in reader.versions(list(expected))]
        return sizes if found == list(expected.values()) else None
