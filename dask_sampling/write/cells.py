"""Writes cells as ``.h5ad``: anndata writes the small parts, and the matrices are streamed."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from dask_sampling.display import Advance
from dask_sampling.errors import FormatError, report_unsupported
from dask_sampling.formats.anndata import OBS, UNS, VAR, keys_of
from dask_sampling.interop.cells import CellSample
from dask_sampling.interop.parts import import_anndata
from dask_sampling.libraries import is_instance
from dask_sampling.plan.request import Ints
from dask_sampling.sources.source import ArraySource, scipy_sparse
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import Hdf5Sink

_GROUPS = ("obsm", "varm", "varp")


def write_cells(
    sink: Hdf5Sink, sample: CellSample, rows: Ints, advance: Advance, *, skip_unsupported: bool
) -> None:
    """Write what `Cells.sample` gave for ``rows``."""
    anndata, matrices = import_anndata(), dict(sample.matrices)
    problems = list(sample.unsupported)
    for path in [path for path in matrices if "/" in keys_of(path)[-1]]:
        problems.append(f"{path}, whose name has a slash")
        del matrices[path]
    with _writing_any_column(anndata):
        parts = _writable(_small_parts(sample.small), "", problems)
        raw = {} if sample.raw is None else _writable(_small_parts(sample.raw), "raw/", problems)
    report_unsupported("saved", problems, skip=skip_unsupported)
    with _writing_any_column(anndata):
        small = anndata.AnnData(**parts)
        if sample.raw is not None:
            stand_in = scipy_sparse().csr_matrix((len(rows), sample.raw.n_vars))
            small.raw = anndata.AnnData(stand_in, var=raw[VAR], varm=raw["varm"])
        anndata.io.write_elem(sink.file, "/", small)
    sizes = {path: max(1, each.nbytes(each.shape[1:])) for path, each in matrices.items()}
    for path, source in matrices.items():
        sink.file.pop(path, None)  # The stand-in for raw's matrix.
        write_rows(
            sink,
            path,
            SampledRows(source, rows),
            _scaled(advance, sizes[path] / sum(sizes.values())),
        )
        sink.describe(path, _marks_of(source))


def _marks_of(source: ArraySource) -> dict[str, Any]:
    """Return the attributes that anndata gives an array of this type, by writing an empty one."""
    empty = scipy_sparse().csr_matrix((1, 1)) if source.sparse else np.empty(0, source.dtype)
    with _trial_of(empty) as written:
        return {key: value for key, value in written.attrs.items() if key != "shape"}


@contextmanager
def _trial_of(value: Any) -> Iterator[Any]:
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        import_anndata().io.write_elem(file, "trial", value)
        yield file["trial"]


def _scaled(advance: Advance, share: float) -> Advance:
    return lambda step: advance(step * share)


@contextmanager
def _writing_any_column(anndata: Any) -> Iterator[None]:
    """Allow the columns that anndata can read, but by default does not write."""
    wanted = {"allow_write_nullable_strings": True, "disallow_forward_slash_in_h5ad": False}
    known = {name: value for name, value in wanted.items() if hasattr(anndata.settings, name)}
    with anndata.settings.override(**known), warnings.catch_warnings(action="ignore"):
        yield


def _small_parts(adata: Any) -> dict[str, Any]:
    return {OBS: adata.obs, VAR: adata.var, UNS: adata.uns} | {
        name: dict(getattr(adata, name)) for name in _GROUPS
    }


def _writable(mapping: Mapping[Any, Any], path: str, problems: list[str]) -> dict[str, Any]:
    """Return a mapping without what cannot be written, which is added to ``problems``."""
    kept = {}
    for name, value in mapping.items():
        if not isinstance(name, str) or "/" in name or name in ("", "."):
            problems.append(f"{path}{name}, as HDF5 cannot hold that name")
        elif isinstance(value, Mapping):
            kept[name] = _writable(value, f"{path}{name}/", problems)
        elif is_instance(value, "pandas", "DataFrame"):
            kept[name] = _writable_columns(value, f"{path}{name}", problems)
        elif (cause := _why_not(value)) is not None:
            problems.append(f"{path}{name} ({cause})")
        else:
            kept[name] = value
    return kept


def _writable_columns(frame: Any, path: str, problems: list[str]) -> Any:
    frame = frame.copy(deep=False)
    for at in np.flatnonzero(frame.dtypes == np.dtype(object)):
        # anndata can write text that has gaps only as categories.
        if (column := frame.iloc[:, at]).hasnans:
            with suppress(TypeError):
                frame.isetitem(at, column.astype("category"))
    if _why_not(frame) is None:
        return frame
    if (cause := _why_not(frame.iloc[:, :0])) is not None:
        raise FormatError(f"The index of {path} cannot be saved: {cause}.")
    causes = [
        "another column has its name" if is_repeat else _why_not(frame.iloc[:, [at]])
        for at, is_repeat in enumerate(frame.columns.duplicated())
    ]
    pairs = zip(frame.columns, causes, strict=True)
    problems += [f"the column {title!r} of {path} ({cause})" for title, cause in pairs if cause]
    return frame.iloc[:, [cause is None for cause in causes]]


def _why_not(value: Any) -> str | None:
    """Say why anndata cannot write a value, after a trial in memory."""
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        return "it has masked values"
    try:
        with _trial_of(value):
            return None
    except Exception as error:  # Each type of value fails in its own way.
        return f"{error!s:.200}".rstrip(".") or type(error).__name__
