"""Tables and progress bars for terminals and notebooks, in which users' text stays text."""

from __future__ import annotations

import html
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dask_sampling.errors import printable

#: Takes the amount of work that has been done since the last call.
Advance = Callable[[float], None]


def no_progress(amount: float) -> None:
    """The ``Advance`` of work that nobody watches."""


def format_bytes(count: float) -> str:
    """Return a size in decimal units, such as ``'1.5 MB'``."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"


@dataclass(frozen=True)
class Summary:
    """A titled table with notes. The first column is text and the others align right."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
            for line in (lines if self.rows else [])
        ]
        return "\n".join([printable(self.title), *body, *map(printable, self.notes)])

    def html(self) -> str:
        def tagged(tag: str, cells: Sequence[object]) -> str:
            return "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in cells)

        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in self.rows)
        head = f"<thead><tr>{tagged('th', self.header)}</tr></thead>"
        table = f"<table>{head}<tbody>{body}</tbody></table>" if self.rows else ""
        title = tagged("strong", [self.title])
        # The two classes stop Jupyter from typesetting a label such as "$a$" as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}'
            f"{tagged('p', self.notes)}</div>"
        )


@contextmanager
def progress(
    activity: str, total: float | None = 1, *, in_bytes: bool = False
) -> Iterator[Advance]:
    """Show a bar on a terminal while the work lasts, and nothing in a pipe.

    ``total`` is ``None`` for work that cannot be measured.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress as bars
    from rich.console import Console

    figures = (
        [bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()]
        if in_bytes
        else [bars.TaskProgressColumn(), bars.TimeElapsedColumn()]
    )
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    with bars.Progress(
        activity, bars.BarColumn(), *figures, console=console, transient=True, redirect_stdout=False
    ) as bar:
        yield partial(bar.advance, bar.add_task(activity, total=total))
