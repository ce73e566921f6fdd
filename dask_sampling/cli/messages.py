"""Warnings and errors, which go to stderr as plain text, with options in place of arguments."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from dask_sampling.cli import INTERRUPTED
from dask_sampling.errors import Argument, SamplingError, message_of, printable

# What stands for an argument that has no option of its own name.
_OPTIONS = {"N": "-n", "storage_options": "--storage-option", "clusters": "--exclude some"}
# The values that are typed otherwise than in Python. A flag has none.
_VALUES = {"True": None, "[None]": "''"}


def say(text: str) -> None:
    """Print a message, with any control character in a name or label spelled out."""
    click.echo("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def _with_options(problem: Exception | str) -> str:
    return message_of(problem).spelled(_as_option)


def _as_option(argument: Argument) -> str:
    option = _OPTIONS.get(argument.name, f"--{argument.name.replace('_', '-')}")
    value = argument.value and _VALUES.get(argument.value, argument.value)
    return f"{option} {value}" if value else option


@contextmanager
def reporting() -> Iterator[None]:
    """Show warnings, a user's mistakes and Ctrl-C as short messages. A bug keeps its traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: say(
            f"Warning: {_with_options(message)}"
        )
        try:
            yield
        except KeyboardInterrupt:
            say("Interrupted.")
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except (SamplingError, OSError) as error:
            say(f"Error: {_with_options(error)}")
            sys.exit(1)
        except MemoryError:
            say("Error: Out of memory. Ask for fewer rows, or save them as .h5 or .zarr.")
            sys.exit(1)
