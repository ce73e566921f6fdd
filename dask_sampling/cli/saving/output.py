"""The path that a sample is saved to. What appears there is whole, and is never an input."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dask_sampling.cli.saving.sinks import SINKS, Sink
from dask_sampling.convert.ancestors import refuse_consolidated_ancestor
from dask_sampling.errors import (
    ArgumentError,
    MissingFileError,
    SamplingError,
    StorageError,
    TargetExistsError,
)
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class Output:
    """``path`` has its links resolved, and ``suffix`` is that of the name that was given."""

    path: Path
    suffix: str
    overwrite: bool

    @classmethod
    def of(cls, text: str, *, overwrite: bool) -> Output:
        location = Location.of(text)
        if location.remote:
            raise ArgumentError(f"{location.name()} is a URL. Save to a local path, and upload it.")
        suffix = Path(text).suffix.lower()
        if suffix not in SINKS:
            raise ArgumentError(f"The output {text!r} must end in one of {', '.join(SINKS)}.")
        return cls(Path(os.path.realpath(location.url)), suffix, overwrite)

    def check(self, inputs: Iterable[Location]) -> None:
        """Refuse an output that cannot or may not be written, before any work is done."""
        for location in inputs:
            source = location.local_path()
            if source and (_within(self.path, Path(source)) or _within(Path(source), self.path)):
                raise ArgumentError(
                    f"The output {self.path} would change the input {location.name()}. "
                    "Save to another path."
                )
        if not self.path.parent.is_dir():
            raise MissingFileError(f"The folder {self.path.parent} does not exist. Make it first.")
        if self.suffix == ".zarr":
            refuse_consolidated_ancestor(Location(str(self.path)))
        self._check_free()

    def _check_free(self) -> None:
        if not os.path.lexists(self.path):
            return
        is_store = any((self.path / name).is_file() for name in (".zgroup", ".zarray", "zarr.json"))
        if not (self.path.is_file() or is_store or _is_empty_folder(self.path)):
            raise TargetExistsError(
                f"{self.path} exists and is neither a file nor a Zarr store, so not even "
                "--overwrite replaces it. Save to another path."
            )
        if not self.overwrite:
            raise TargetExistsError(f"{self.path} exists. Pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[Sink]:
        """Yield a sink in a hidden folder beside the output; move it into place when whole."""
        try:
            folder = Path(tempfile.mkdtemp(".partial", ".dask-sampling-", self.path.parent))
            try:
                sink = SINKS[self.suffix](folder / "new")
                with closing(sink):
                    yield sink
                    sink.finish()
                _flush(folder / "new")
                self._publish(folder / "new", folder / "old")
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        except SamplingError:
            raise
        except (OSError, RuntimeError) as error:  # h5py has both for a full disk.
            cause = os.strerror(code) if (code := getattr(error, "errno", None)) else error
            raise StorageError(f"{self.path} was not saved: {cause}.") from error

    def _publish(self, new: Path, old: Path) -> None:
        if new.is_file() and not self.overwrite:
            # Unlike a rename, a link fails if another program has made the file meanwhile.
            with suppress(OSError):
                return os.link(new, self.path)
        self._check_free()
        try:
            # No rename replaces a folder, or puts one in the place of a file.
            if self.path.is_dir() or (new.is_dir() and self.path.exists()):
                self.path.rename(old)
            new.replace(self.path)
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
        return None


def _within(inner: Path, outer: Path) -> bool:
    """Tell whether a path is another or lies in it, whatever links or letter case hide that."""
    return outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _flush(path: Path) -> None:
    """Put the bytes on the disk before the name is, so that a power cut leaves no empty output."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
