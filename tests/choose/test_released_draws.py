"""Rows that release 0.2.0 drew. A literal here may never be changed."""

import numpy as np
import pandas as pd
import pytest

from dask_sampling import (
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    iter_batches,
    open_array,
    read_labels,
)
from tests.arrays import assert_same

ROWS = np.arange(1000)
LABELS = np.digitize(ROWS * 37 % 1000, [700, 900, 990])
TABLE = pd.DataFrame({"site": ROWS % 2, "kind": LABELS > 0})


def draw(*amount, labels=LABELS, **options):
    return list(balanced_indices(labels, *amount, rng=7, **options))


def split(parts, **options):
    return [list(part)[:4] for part in balanced_split(LABELS, parts, rng=7, **options).values()]


def batches(size, labels=LABELS, **options):
    options = {"rng": 7, "start_batch": 50, "n_batches": 52} | options
    return [rows.tolist() for rows, _ in iter_batches(ROWS, labels, size, **options)]


def pool(seed):
    return balanced_indices(LABELS, 200, rng=seed)


CALLS = {
    "blend": lambda: draw(9),
    "equal, with a tie": lambda: draw(6, strategy="equal"),
    "proportional": lambda: draw(9, strategy="proportional", order="shuffle"),
    "greedy": lambda: draw(9, strategy="greedy"),
    "fewer rows than clusters": lambda: draw(2),
    "weights": lambda: draw(6, strategy={0: 1, 1: 0, 2: 0.5, 3: 2}),
    "nested": lambda: draw(8, labels=TABLE, strategy="nested"),
    "nested, one column": lambda: draw(6, strategy="nested"),
    "oversampled": lambda: draw(per_cluster={3: 12}, oversample=True),
    "mask and exclude": lambda: draw(6, where=ROWS % 3 > 0, exclude=[1, 99]),
    "pool of another seed": lambda: draw(6, where=pool(8)),
    "shared chunks": lambda: draw(9, share_chunks=50),
    "raster": lambda: draw(6, labels=LABELS.reshape(25, 40), share_chunks=(5, 8)),
    "Strata": lambda: list(Strata(LABELS).draw(6, clusters=[1, 3], rng=7)),
    "split by fractions": lambda: split({"a": 0.7, "b": 0.2, "c": 0.1}),
    "split by counts": lambda: split({"a": 8, "b": 16}),
    "split with the rest": lambda: split({"a": 8, "b": 1.0}),
    "split by groups": lambda: split({"a": 0.75, "b": 0.25}, groups=ROWS % 41),
    "batches": lambda: batches(6),
    "batches of one of each": lambda: batches(4),
    "batches by weight": lambda: batches(7, strategy={0: 3, 1: 2, 2: 1, 3: 1}),
    "batches of a rank": lambda: batches(5, rank=1, world_size=3),
    "batches from a pool of their seed": lambda: batches(5, where=pool(7)),
    "ranks over a Selection": lambda: batches(
        6, pool(7), rank=1, world_size=2, rng=None, start_batch=15
    ),
}
RELEASED = {
    "blend": [216, 227, 431, 434, 444, 519, 540, 563, 588],
    "equal, with a tie": [216, 227, 434, 540, 563, 588],
    "proportional": [519, 434, 563, 540, 588, 216, 444, 227, 232],
    "greedy": [216, 227, 431, 434, 444, 519, 540, 563, 588],
    "fewer rows than clusters": [434, 563],
    "weights": [108, 189, 216, 227, 434, 540],
    "nested": [227, 434, 444, 519, 540, 563, 588, 695],
    "nested, one column": [216, 227, 434, 540, 563, 588],
    "oversampled": [27, 54, 81, 108, 135, 162, 189, 189, 216, 216, 243, 270],
    "mask and exclude": [227, 232, 350, 431, 434, 605],
    "pool of another seed": [20, 216, 434, 454, 540, 694],
    "shared chunks": [130, 134, 135, 146, 502, 506, 518, 540, 843],
    "raster": [189, 446, 482, 484, 551, 687],
    "Strata": [20, 189, 216, 563, 588, 695],
    "split by fractions": [[3, 5, 6, 7], [1, 4, 11, 13], [0, 2, 8, 15]],
    "split by counts": [[216, 227, 434, 444], [20, 29, 45, 108]],
    "split with the rest": [[216, 227, 434, 444], [0, 1, 2, 3]],
    "split by groups": [[1, 2, 3, 5], [0, 4, 7, 8]],
    "batches": [[208, 401, 107, 243, 628, 479], [405, 216, 581, 913, 53, 81]],
    "batches of one of each": [[118, 561, 214, 135], [109, 76, 972, 27]],
    "batches by weight": [[276, 916, 150, 214, 481, 94, 135], [611, 591, 907, 972, 321, 313, 27]],
    "batches of a rank": [[268, 108, 498, 344, 918], [162, 439, 103, 864, 189]],
    "batches from a pool of their seed": [[511, 81, 326, 752, 349], [135, 553, 290, 297, 108]],
    "ranks over a Selection": [[914, 927, 936, 940, 944, 945], [994, 999]],
}


@pytest.mark.filterwarnings("ignore:N=2 is less")
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_rows_that_it_gave(name):
    assert CALLS[name]() == RELEASED[name]


def test_the_main_job_gives_the_rows_that_it_gave_of_a_real_file(corpus):
    path = corpus / "Minqi824+ADBench/32_shuttle.npz"
    labels, values = read_labels(path, "y"), np.load(path)["X"]
    rows = balanced_indices(labels, 1000, rng=0).indices
    assert (rows[:6].tolist(), int((rows * np.arange(1000)).sum())) == (
        [201, 239, 255, 392, 436, 688],
        16347035902,
    )
    assert_same(balanced_take(open_array(path, "X"), labels, N=1000, rng=0).compute(), values[rows])
