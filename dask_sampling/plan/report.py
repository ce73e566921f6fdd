"""The plan of a sample as people read it: ``ReadPlan`` and its parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dask_sampling.display import Summary, format_bytes
from dask_sampling.errors import import_extra
from dask_sampling.plan.request import Ints

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TASKS_SHOWN = 10
_PLOT_CELLS = 2000


@dataclass(frozen=True)
class Schema:
    """The dtype of a task's rows, and the shape of one."""

    dtype: np.dtype
    row_shape: tuple[int, ...]


@dataclass(frozen=True)
class ExecStats:
    """What a task was measured to cost."""

    wall_s: float
    cpu_s: float
    bytes_read: int
    chunks_decoded: int


@dataclass(frozen=True)
class PlannedTask:
    """One read task. ``size_bytes`` is what it returns, not what it reads."""

    num_rows: int
    size_bytes: int
    schema: Schema
    input_files: tuple[str, ...]
    exec_stats: ExecStats | None = None


@dataclass(frozen=True, repr=False)
class ReadPlan:
    """How a sample is read, as returned by `explain`. It prints as a short table.

    Attributes
    ----------
    path : {"direct", "general"}
        Whether the sample reads the file itself, or indexes the blocks of a dask array.
    reason : str or None
        Why the path is not direct, or why the format's own library decodes.
    chunks_touched, chunks_total : int
        Storage chunks on the direct path, where each row of an unchunked file counts as one.
        Dask blocks on the general path.
    tasks : tuple
        The read tasks, each with ``num_rows``, ``size_bytes``, ``schema`` (``dtype`` and
        ``row_shape``), ``input_files`` and ``exec_stats``. The last is ``None`` unless the plan was
        analyzed, and then has ``wall_s``, ``cpu_s``, ``bytes_read`` and ``chunks_decoded``.

    Examples
    --------
    >>> import dask.array as da
    >>> from dask_sampling import explain, take
    >>> plan = explain(take(da.arange(100, chunks=10), [3, 5, 97]))
    >>> plan.path, plan.chunks_touched, plan.chunks_total
    ('general', 2, 10)
    """

    path: Literal["direct", "general"]
    reason: str | None
    chunks_touched: int
    chunks_total: int
    tasks: tuple[PlannedTask, ...]
    _hint: str | None = None
    # The touched groups of chunks along the sampled axes, and how many such groups there are.
    _groups: Ints = field(default_factory=lambda: np.empty(0, np.int64), compare=False)
    _group_count: int = 0
    _steps: tuple[str, ...] = ()

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Show which chunks along the sampled axis are touched. Needs the ``plot`` extra.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default a new figure.
        """
        pyplot: Any = import_extra("matplotlib.pyplot", extra="plot", purpose="ReadPlan.plot()")
        axes: Axes = ax or pyplot.subplots(figsize=(8, 2), layout="constrained")[1]
        count = max(self._group_count, 1)
        per_cell = -(-count // _PLOT_CELLS)
        edges = np.append(np.arange(0, count, per_cell), count)
        touched = np.bincount(self._groups // per_cell, minlength=len(edges) - 1)
        axes.stairs(100 * touched / np.diff(edges), edges, fill=True)
        axes.set(xlim=(0, count), xlabel="chunk along the sampled axis", ylabel="% touched")
        axes.set_title(f"{self.chunks_touched:,} of {self.chunks_total:,} chunks touched")
        return axes

    def _table(self) -> Summary:
        header = ["task", "rows", "size"]
        if any(task.exec_stats for task in self.tasks):
            header += ["wall", "cpu", "read", "decoded"]
        rows = [[index, *_cells(task)] for index, task in enumerate(self.tasks[:_TASKS_SHOWN])]
        notes = []
        if len(self.tasks) > _TASKS_SHOWN:
            notes.append(f"... and {len(self.tasks) - _TASKS_SHOWN:,} more tasks")
        files = list(dict.fromkeys(name for task in self.tasks for name in task.input_files))
        if files:
            more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
            notes.append(f"Reads: {files[0]}{more}")
        if self._steps:
            notes.append(f"Steps: {', '.join(self._steps)}")
        if self.reason:
            notes.append(f"Reason: {self.reason}")
        if self._hint:
            notes.append(f"Hint: {self._hint}")
        title = (
            f"ReadPlan: {self.path} path, {self.chunks_touched:,} of {self.chunks_total:,} chunks, "
            f"{len(self.tasks):,} task{'' if len(self.tasks) == 1 else 's'}"
        )
        return Summary(title, header, rows, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _cells(task: PlannedTask) -> list[str]:
    cells = [f"{task.num_rows:,}", format_bytes(task.size_bytes)]
    if stats := task.exec_stats:
        cells += [f"{stats.wall_s * 1000:.1f} ms", f"{stats.cpu_s * 1000:.1f} ms"]
        cells += [format_bytes(stats.bytes_read), f"{stats.chunks_decoded:,}"]
    return cells
