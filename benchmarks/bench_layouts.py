"""The main table and the chart: scattered rows of the standard array, on eight layouts."""

from __future__ import annotations

import io
from pathlib import Path
from typing import IO

from matplotlib.figure import Figure

from benchmarks.arrays import MAIN
from benchmarks.harness import Section, Settings, duration, ratio
from benchmarks.peers import STOCK_DASK
from benchmarks.reading import COLUMNS, Times, time_layout


def run(settings: Settings) -> list[Section]:
    few, many = {}, {}
    for name in MAIN:
        is_fast = name in ("hdf5-contiguous", "hdf5-chunked", "zarr-shards", "blosc2-small")
        few[name] = time_layout(
            settings, name, settings.pick(1000, quick=50), rounds=21 if is_fast else 5
        )
        many[name] = few[name] if settings.quick else time_layout(settings, name, 100_000, rounds=3)
    _chart(few, settings.docs / "speed.svg" if settings.docs else io.BytesIO())
    return [
        _table("1000 rows", "The median of 21 rounds on the four fastest layouts, else of 5.", few),
        _table("100,000 rows", "The median of 3 rounds.", many),
        Section(
            "Every peer",
            "The same runs, peer by peer.",
            ["layout", "peer", "1000 rows", "100,000 rows"],
            [
                [
                    "" if place else MAIN[name].title,
                    peer,
                    duration(time),
                    duration(many[name].peers[peer]),
                ]
                for name, times in few.items()
                for place, (peer, time) in enumerate(times.peers.items())
            ],
            printed_only=True,
        ),
    ]


def _table(title: str, method: str, results: dict[str, Times]) -> Section:
    rows = [
        [
            MAIN[name].title,
            *times.cells(),
            ratio(times.peers[STOCK_DASK] / times.ours),
            ratio(times.ours / times.floor),
        ]
        for name, times in results.items()
        if times.floor
    ]
    return Section(title, method, [*COLUMNS, "against stock dask", "time ÷ floor"], rows)


def _chart(results: dict[str, Times], target: Path | IO[bytes]) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    series = {
        "stock dask": ("#c9ccd1", [times.peers[STOCK_DASK] for times in results.values()]),
        "fastest peer, best settings": (
            "#7b828c",
            [min(times.peers.values()) for times in results.values()],
        ),
        "dask-sampling": ("#e8590c", [times.ours for times in results.values()]),
    }
    for shift, (label, (colour, seconds)) in enumerate(series.items()):
        places = [row + 0.28 * (shift - 1) for row in range(len(results))]
        bars = axes.barh(places, [1000 * each for each in seconds], 0.27, color=colour, label=label)
        axes.bar_label(bars, [duration(each) for each in seconds], padding=2, fontsize=7)
    axes.set_yticks(range(len(results)), [MAIN[name].title for name in results], fontsize=9)
    axes.set(xscale="log", xlabel="milliseconds from opening the file to rows in hand (log scale)")
    axes.set_xlim(1, 3 * axes.get_xlim()[1])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("1000 random rows of 5,000,000 × 100 float32: shorter is faster", fontsize=11)
    figure.legend(loc="outside lower right", ncols=3, frameon=False, fontsize=9)
    figure.savefig(target, format="svg", metadata={"Date": None, "Creator": None})
