"""Items, frames and single elements of a Blosc2 BatchArray, against loops over blosc2 itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import blosc2
import numpy as np

from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from dask_sampling import open_array, open_frames, take, take_points

LOOP, SORTED_LOOP = "loop", "sorted loop"
# Each turn of the plain loop costs the same, so it is timed on the first few.
LOOP_TURNS = 300
MARK = np.int32(0x7A7B7C7D)


@dataclass(frozen=True)
class Store:
    """Frame ``i`` is filled with ``i``."""

    frames: int
    elements: int
    per_batch: int
    per_block: int

    @cached_property
    def _template(self) -> bytes:
        return self._made_by_blosc2(int(MARK))

    def _made_by_blosc2(self, value: int) -> bytes:
        return blosc2.full(self.elements, value, dtype="int32").to_cframe()

    def frame(self, number: int) -> bytes:
        """Return what blosc2 would make, a hundred times sooner."""
        return self._template.replace(MARK.tobytes(), np.int32(number).tobytes())

    def build(self, path: Path) -> None:
        assert self.frame(12345) == self._made_by_blosc2(12345)
        cparams = {"codec": blosc2.Codec.ZSTD, "clevel": 1}
        array = blosc2.BatchArray(self.per_block, urlpath=str(path), mode="w", cparams=cparams)
        for start in range(0, self.frames, self.per_batch):
            array.append([self.frame(number) for number in range(start, start + self.per_batch)])


@dataclass(frozen=True)
class Level:
    """``rebuild`` turns an item and an element's position into what ``ours`` gives for them."""

    title: str
    count: int
    ours: Callable[[np.ndarray, np.ndarray], Any]
    rebuild: Callable[[bytes, int], Any]
    is_right: Callable[[Any, int], bool]


def levels(path: Path, store: Store, count: int) -> list[Level]:
    items, frames = open_array(path), open_frames(path)
    return [
        Level(
            "raw items",
            count,
            lambda rows, _: take(items, rows).compute(),
            lambda item, _: item,
            lambda item, row: item == store.frame(row),
        ),
        Level(
            "whole frames",
            1,
            lambda rows, _: take(frames, rows).compute(),
            lambda item, _: blosc2.ndarray_from_cframe(item)[:],
            lambda frame, row: frame.shape == (store.elements,) and bool((frame == row).all()),
        ),
        Level(
            "single elements",
            count,
            lambda rows, places: take_points(frames, rows, places).compute(),
            lambda item, place: blosc2.ndarray_from_cframe(item)[place],
            lambda element, row: element == row,
        ),
    ]


def compare(level: Level, path: Path, store: Store, rounds: int) -> list[str]:
    array, rng = blosc2.BatchArray(urlpath=str(path), mode="r"), np.random.default_rng(0)
    turns = min(level.count, LOOP_TURNS)

    def addresses(wanted: np.ndarray) -> Iterator[tuple[int, int, int]]:
        return ((*divmod(row, store.per_batch), place) for row, place in wanted.T.tolist())

    def loop(wanted: np.ndarray) -> list[Any]:
        return [level.rebuild(array[i][j], k) for i, j, k in addresses(wanted[:, :turns])]

    def sorted_loop(wanted: np.ndarray) -> list[Any]:
        order, results, held = np.argsort(wanted[0]), [None] * level.count, None
        for slot, (i, j, k) in zip(order, addresses(wanted[:, order]), strict=True):
            if i != held:
                held, batch = i, array[i]
            results[slot] = level.rebuild(batch[j], k)
        return results

    def check(name: str, wanted: np.ndarray, results: Any) -> None:
        rows = wanted[0, : turns if name == LOOP else None].tolist()
        assert all(level.is_right(*pair) for pair in zip(results, rows, strict=True)), name

    seconds = race(
        {OURS: lambda wanted: level.ours(*wanted), LOOP: loop, SORTED_LOOP: sorted_loop},
        fresh_input=lambda: rng.integers(0, [[store.frames], [store.elements]], (2, level.count)),
        check=check,
        rounds=rounds,
    )
    each = {
        name: total / (turns if name == LOOP else level.count) for name, total in seconds.items()
    }
    peers = [
        f"{duration(each[peer])} ({ratio(each[peer] / each[OURS])})" for peer in (LOOP, SORTED_LOOP)
    ]
    return [level.title, f"{level.count:,}", duration(each[OURS]), *peers]


def run(settings: Settings) -> list[Section]:
    full = Store(10**7 if settings.full_size else 10**6, 10**8, 10_000, 1000)
    store = settings.pick(full, quick=Store(2000, 10**5, 500, 50))
    path = settings.built(f"frames-{store.frames}.b2b", store.build)
    rounds = 1 if settings.quick or settings.full_size else 3
    rows = [
        compare(level, path, store, rounds)
        for level in levels(path, store, settings.pick(10_000, quick=100))
    ]
    method = (
        f"A BatchArray of {store.frames:,} frames of {store.elements:,} constant int32 elements, "
        f"{store.per_batch:,} frames a batch and {store.per_block:,} a block, at zstd level 1. "
        "Times are for each item, frame or element taken, with the speed-up in brackets. The loop "
        f"is `ndarray_from_cframe(b[i][j])[k]` as far as the level needs, over the first "
        f"{LOOP_TURNS}. The sorted loop keeps each `b[i]`, so that it too decodes a block once. "
        "`--full-size` has ten million frames."
    )
    return [Section("Blosc2 BatchArray", method, ["level", "taken", OURS, LOOP, SORTED_LOOP], rows)]
