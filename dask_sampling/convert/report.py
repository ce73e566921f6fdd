"""What a conversion did, as a value that prints as a table."""

from __future__ import annotations

from dataclasses import dataclass

from dask_sampling.display import Summary, format_bytes

_ARRAYS_SHOWN = 20


@dataclass(frozen=True)
class Note:
    """An object of the source, and why it was skipped or how it was changed."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass(frozen=True)
class CopiedArray:
    """One array of the target. ``nbytes`` is its size in memory, ``stored_bytes`` on disk."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    nbytes: int
    stored_bytes: int


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """What :func:`to_zarr` did. It prints as a table, in a terminal or a notebook.

    Attributes
    ----------
    source, target : str
        Their names, without credentials.
    arrays : tuple
        Each has ``path``, ``shape``, ``dtype``, ``chunks``, ``shards``, ``nbytes`` and
        ``stored_bytes``.
    groups : tuple of str
        The paths of the groups in the target.
    skipped, changed : tuple
        What was left out, and what is stored in another form. Each has ``path`` and ``reason``.
        In a path, ``/x@units`` is an attribute and ``/x['age']`` a field.
    source_bytes, target_bytes : int
        The stored size of the arrays, before and after. For a source that is neither one HDF5 file
        nor a Zarr store, the first is its size in memory.
    seconds : float
    verified : bool
        Whether every value was read back and compared.
    resumed_bytes : int
        The part of ``target_bytes`` that an interrupted call had written already.
    """

    source: str
    target: str
    arrays: tuple[CopiedArray, ...]
    groups: tuple[str, ...]
    skipped: tuple[Note, ...]
    changed: tuple[Note, ...]
    source_bytes: int
    target_bytes: int
    seconds: float
    verified: bool
    resumed_bytes: int

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Summary:
        largest = sorted(self.arrays, key=lambda array: -array.stored_bytes)[:_ARRAYS_SHOWN]
        rows = [
            (
                array.path or "/",
                array.shape,
                array.dtype if len(array.dtype) <= 16 else "compound",
                array.chunks,
                array.shards or "-",
                format_bytes(array.stored_bytes),
            )
            for array in sorted(largest, key=lambda array: array.path)
        ]
        hidden = len(self.arrays) - len(rows)
        notes = [f"... and {_count(hidden, 'smaller array')}"] if hidden else []
        notes += [f"Skipped {note}" for note in self.skipped]
        notes += [f"Changed {note}" for note in self.changed[:_ARRAYS_SHOWN]]
        if len(self.changed) > _ARRAYS_SHOWN:
            notes.append(f"... and {_count(len(self.changed) - _ARRAYS_SHOWN, 'more change')}")
        if self.resumed_bytes:
            notes.append(f"Resumed: {format_bytes(self.resumed_bytes)} were already written.")
        verdict = "verified apart from what was skipped" if self.skipped else "verified"
        notes.append(
            f"Copied {_count(len(self.arrays), 'array')} and {_count(len(self.groups), 'group')}, "
            f"skipped {len(self.skipped)}: {format_bytes(self.source_bytes)} became "
            f"{format_bytes(self.target_bytes)} in {self.seconds:.1f} s, "
            f"{verdict if self.verified else 'not verified'}."
        )
        header = ("array", "shape", "dtype", "chunks", "shards", "stored")
        return Summary(f"{self.source} -> {self.target}", header, rows, notes)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
