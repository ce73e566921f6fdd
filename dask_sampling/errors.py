"""The errors and warnings that the library raises, and the wording that they share."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

_MOST_NAMED = 10
_shown: defaultdict[str, dict[Any, Any]] = defaultdict(dict)


class SamplingError(Exception):
    """Base of every error that dask-sampling raises.

    Each error is also the builtin that a caller would catch: ``IndexError``, ``ValueError``,
    ``KeyError``, ``OSError``, ``TypeError`` or ``ImportError``.

    Examples
    --------
    >>> from dask_sampling import SamplingError, allocate
    >>> try:
    ...     allocate([10, 20], N=-1)
    ... except SamplingError as error:
    ...     print(isinstance(error, ValueError))
    True
    """

    def __init__(self, message: str) -> None:
        super().__init__(_escaped(message))


class ArgumentError(SamplingError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is the wrong kind of thing."""


class RowIndexError(SamplingError, IndexError):
    """An index is out of range."""


class IndexShapeError(RowIndexError, ValueError):
    """Indices, a mask or an axis do not fit the array's dimensions."""


class IndexTypeError(RowIndexError, TypeError, ValueError):
    """Indices are not integers that are at hand."""


class UnknownNameError(SamplingError, KeyError, ValueError):
    """A dataset, column or cluster does not exist."""

    def __str__(self) -> str:
        # KeyError would print the message as a quoted repr.
        return str(self.args[0])


class StorageError(SamplingError, OSError):
    """A file cannot be read or written, or its bytes are damaged."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file does not exist."""


class TargetExistsError(StorageError, FileExistsError):
    """An output exists and may not be replaced."""


class FormatError(StorageError, ValueError):
    """A file holds something other than what was asked for."""


class MissingExtraError(SamplingError, ImportError):
    """An optional dependency is not installed."""


@dataclass(frozen=True)
class Argument:
    """An argument that a message speaks of, with a ``value`` as Python would spell it."""

    name: str
    value: str | None = None
    #: What Python users read, where that is more than the name and the value.
    wording: str | None = None

    def __str__(self) -> str:
        return self.wording or (self.name if self.value is None else f"{self.name}={self.value}")


class Message(str):
    """The text of an error or a warning that keeps its arguments apart from its other words.

    It reads as Python, and the command line spells it again with flags.

    >>> message = Message("Pass ", Argument("overwrite", "True"), ".")
    >>> print(message, message.spelled(lambda argument: f"--{argument.name}"))
    Pass overwrite=True. Pass --overwrite.
    """

    parts: tuple[str | Argument, ...]

    def __new__(cls, *parts: str | Argument) -> Message:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def spelled(self, spell: Callable[[Argument], str]) -> str:
        def text(part: str | Argument) -> str:
            if isinstance(part, Argument):
                return spell(part)
            return part.spelled(spell) if isinstance(part, Message) else part

        return "".join(map(text, self.parts))


def printable(value: object) -> str:
    """Return ``value`` as text, with control characters spelled out so that none acts."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def _escaped(message: str) -> str:
    """Spell out the control characters that names of files, columns and labels can bring in."""
    if message.isprintable():
        return message
    if not isinstance(message, Message):
        return printable(message)
    return Message(*(_escaped(part) if isinstance(part, str) else part for part in message.parts))


def message_of(problem: BaseException | str) -> Message:
    """Return an error's text with its arguments, which formatting it into a string would lose."""
    text = problem.args[0] if isinstance(problem, BaseException) and problem.args else problem
    return text if isinstance(text, Message) else Message(str(problem))


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. "
            f"Install the extra: pip install 'dask-sampling[{extra}]'"
        ) from error


def list_nearest(wanted: object, candidates: Iterable[object], *, limit: int = 10) -> str:
    """List the candidates for a message, those spelled most like ``wanted`` first."""
    matcher = difflib.SequenceMatcher(b=str(wanted).casefold())

    def likeness(candidate: object) -> float:
        text = str(candidate).casefold()
        ratios = []
        for spelling in {text, text.rpartition("/")[2]}:
            matcher.set_seq1(spelling)
            ratios.append(matcher.ratio())
        return max(ratios)

    ranked = sorted(candidates, key=likeness, reverse=True)
    listed = ", ".join(repr(candidate) for candidate in ranked[:limit])
    return f"{listed} and {len(ranked) - limit} more" if len(ranked) > limit else listed


def report_unsupported(verb: str, problems: Sequence[str], *, skip: bool) -> None:
    """Refuse the parts of an input that cannot be kept. With ``skip``, warn that they are not."""
    if not problems:
        return
    more = f"; and {len(problems) - _MOST_NAMED:,} more" if len(problems) > _MOST_NAMED else ""
    listed = "; ".join(problems[:_MOST_NAMED]) + more
    if not skip:
        option = Argument("skip_unsupported", "True")
        text = Message(f"This cannot be {verb}: {listed}. To leave it out, pass ", option, ".")
        raise FormatError(text)
    warn(f"Skipped what cannot be {verb}: {listed}.")


def caller_frame() -> FrameType:
    """Return the innermost frame that is not the package's own."""
    package, frame = os.path.dirname(__file__) + os.sep, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
    return frame


def warn(message: str) -> None:
    """Issue a ``UserWarning`` that points at the caller's own line."""
    frame = caller_frame()
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "<unknown>")
    # warnings.warn would note what it has shown among the caller's globals, which may be in use.
    warnings.warn_explicit(
        _escaped(message), UserWarning, file, frame.f_lineno, module, _shown[file]
    )
