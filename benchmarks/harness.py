"""What every benchmark shares: its settings, an interleaved race, and a peak-memory probe."""

from __future__ import annotations

import gc
import multiprocessing
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

Input = TypeVar("Input")

OURS = "dask-sampling"


@dataclass(frozen=True)
class Settings:
    """Where arrays are kept, and whether this is the quick run that only checks the code."""

    folder: Path
    quick: bool
    #: The folder of the performance page, if this run rewrites it.
    docs: Path | None = None

    def pick(self, full: Input, *, quick: Input) -> Input:
        return quick if self.quick else full

    def built(self, name: str, build: Callable[[Path], object]) -> Path:
        """Return the path of a stored input, building it unless an earlier run finished it."""
        path, marker = self.folder / name, self.folder / f"{name}.built"
        if not (marker.exists() and path.exists()):
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)
            build(path)
            marker.touch()
        return path


@dataclass(frozen=True)
class Section:
    """One part of the performance page."""

    title: str
    method: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: Detail that a run prints, and the page does without.
    printed_only: bool = False

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(line)} |" for line in [self.header, *self.rows])
        table = "\n".join([header, "|---" * len(self.header) + "|", *rows])
        return f"## {self.title}\n\n{self.method}\n\n{table}\n"


def standard_values(start: int, stop: int, width: int = 100) -> np.ndarray:
    """Return normal float32 values rounded to 1/64, the same for the same arguments."""
    values = np.random.default_rng(start).standard_normal((stop - start, width), dtype="f4")
    return np.round(values * 64) / np.float32(64)


def race(
    contestants: Mapping[str, Callable[[Input], Any]],
    *,
    fresh_input: Callable[[], Input],
    check: Callable[[str, Input, Any], None],
    rounds: int,
    before_each: Callable[[], None] = lambda: None,
    keeps: Callable[[str, Mapping[str, float]], bool] = lambda name, seconds: True,
) -> dict[str, float]:
    """Return each contestant's median seconds over interleaved rounds of fresh input.

    An untimed first round pays for imports. ``check`` sees every result, and must raise on a
    wrong one. A contestant that ``keeps`` refuses, given the first round's times, runs only then.
    """
    names = list(contestants)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        given = fresh_input()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect(1)
            before_each()
            start = time.perf_counter()
            result = contestants[name](given)
            seconds[name].append(time.perf_counter() - start)
            check(name, given, result)
            del result
        if not turn:
            first = {name: times[0] for name, times in seconds.items()}
            names = [name for name in names if keeps(name, first)]
    return {name: statistics.median(times[1:] or times) for name, times in seconds.items()}


def peak_memory(work: Callable[..., object], *args: object) -> tuple[int, int]:
    """Run ``work(*args)`` in a new process; return its resident bytes before, and at the peak."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watch_memory, work, args).result()


def _watch_memory(work: Callable[..., object], args: tuple[object, ...]) -> tuple[int, int]:
    process, finished = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.002):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work(*args)
    finally:
        finished.set()
        watcher.join()
    return seen[0], max(seen)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def ratio(value: float) -> str:
    return f"{value:.0f}×" if value >= 20 else f"{value:.{1 if value >= 2 else 2}f}×"
