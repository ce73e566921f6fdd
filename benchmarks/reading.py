"""Races the library, its peers and the floor on one layout."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import floor
from benchmarks.arrays import LAYOUTS, MAIN, standard, stored, warm
from benchmarks.harness import OURS, Settings, duration, race, ratio
from benchmarks.peers import Contestant, ours, peers
from dask_sampling.formats.hdf5.chunks import _tables

FLOOR = "floor"
COLUMNS = ["layout", OURS, "fastest peer", "speed-up", "already open", "without expert settings"]
_rng = np.random.default_rng()


@dataclass(frozen=True)
class Times:
    ours: float
    peers: dict[str, float]
    floor: float | None
    #: The speed-up over the fastest peer, when nobody's opening and closing is counted.
    speedup_when_open: float

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.ours

    @property
    def untuned_speedup(self) -> float:
        """The ratio to the fastest peer that uses no expert setting."""
        return min(time for peer, time in self.peers.items() if "," not in peer) / self.ours

    def cells(self) -> list[str]:
        return [
            duration(self.ours),
            self.best_peer,
            f"**{ratio(self.speedup)}**",
            ratio(self.speedup_when_open),
            ratio(self.untuned_speedup),
        ]


@dataclass(frozen=True)
class _Round:
    rows: np.ndarray
    expected: np.ndarray
    jobs: list[floor.Job]


def fresh_rows(length: int, count: int) -> np.ndarray:
    return np.sort(_rng.choice(length, min(count, length // 2), replace=False))


def require_equal(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        raise AssertionError(f"{name} returned wrong rows")


def time_layout(
    settings: Settings,
    name: str,
    count: int,
    *,
    rounds: int,
    runs: Callable[[str], bool] = lambda peer: True,
    before_each: Callable[[], None] | None = None,
) -> Times:
    """Time ``count`` fresh rows a round, from a warm cache unless ``before_each`` evicts it."""
    layout, path = LAYOUTS[name], stored(settings, name)
    values = layout.derive(standard(settings))
    with_floor = name in MAIN and before_each is None

    def fresh() -> _Round:
        rows = fresh_rows(values.shape[layout.axis], count)
        jobs = floor.jobs_for(name, path, rows) if with_floor else []
        return _Round(rows, values[(slice(None),) * layout.axis + (rows,)], jobs)

    def check(contestant: str, given: _Round, result: Any) -> None:
        if contestant != FLOOR:
            require_equal(contestant, result, given.expected)
        elif result < given.expected.nbytes:
            raise AssertionError("the floor decoded less than the rows")

    def prepare() -> None:
        _tables.clear()  # a run that opens the file knows nothing of its chunk index
        if before_each is not None:
            before_each()

    readers = {peer: read for peer, read in peers(path, layout).items() if runs(peer)}
    readers[OURS] = ours(path, layout)
    contestants = {key: _on_rows(read) for key, read in readers.items()}
    if with_floor:
        contestants[FLOOR] = lambda given: floor.run(given.jobs)
    if before_each is None:
        warm(path)
    seconds = race(
        contestants,
        fresh_input=fresh,
        check=check,
        rounds=settings.pick(rounds, quick=1),
        before_each=prepare,
        keeps=_is_a_contender,
    )
    when_open = {
        key: statistics.median(read.seconds_when_open[1:] or read.seconds_when_open)
        for key, read in readers.items()
    }
    own = when_open.pop(OURS)
    return Times(
        seconds.pop(OURS), seconds, seconds.pop(FLOOR, None), min(when_open.values()) / own
    )


def _on_rows(read: Contestant) -> Callable[[_Round], Any]:
    return lambda given: read(given.rows)


def _is_a_contender(name: str, seconds: Mapping[str, float]) -> bool:
    best = min(time for other, time in seconds.items() if other not in (OURS, FLOOR))
    return name in (OURS, FLOOR) or seconds[name] < max(1, 2 * best)
