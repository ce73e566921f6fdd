"""Warnings, errors and progress, which all go to stderr as plain text."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from dask_sampling.display import printable
from dask_sampling.errors import SamplingError

#: The exit status after Ctrl-C, as shells report it.
INTERRUPTED = 130

#: Takes the share of the work that has been done since the last call.
Advance = Callable[[float], None]

# The library's advice names arguments, which are options here.
_AS_OPTIONS = {
    r"\b(as|Leave) (dataset|column)\b": r"\1 --\2",
    r"\boverwrite=True\b": "--overwrite",
    r"\bexclude=\[None\]": "--exclude ''",
    r"\bzarr_format=(\d)": r"--zarr-format \1",
    r"\bstorage_options\b": "--storage-option",
    r"\bper_cluster(?= sets)": "--per-cluster",
    r"\bgive N\b": "give -n",
    r"\bN=(?=[\d,]+ is less)": "-n ",
    r"\bRaise N, or name the ones that matter with clusters=": "Raise -n, or --exclude some",
}


def say(message: object) -> None:
    """Print a message, with any control character in a name or label spelled out."""
    text = str(message)
    for argument, option in _AS_OPTIONS.items():
        text = re.sub(argument, option, text)
    click.echo("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show warnings, a user's mistakes and Ctrl-C as short messages. A bug keeps its traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: say(f"Warning: {message}")
        try:
            yield
        except KeyboardInterrupt:
            say("Interrupted.")
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except (SamplingError, OSError) as error:
            say(f"Error: {error}")
            sys.exit(1)
        except MemoryError:
            say("Error: Out of memory. Ask for fewer rows, or save them as .h5 or .zarr.")
            sys.exit(1)


@contextmanager
def progress(activity: str, *, measured: bool = True) -> Iterator[Advance]:
    """Show a bar on a terminal while the work lasts, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    with bars.Progress(
        activity, *columns, console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(activity, total=1 if measured else None)
        yield lambda share: bar.advance(task, share)
