"""``where`` and ``exclude`` in every form give the draw that one plain mask gives."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    iter_batches,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = np.arange(300)
LABELS = ROWS % 4
UNWANTED, WANTED = ROWS % 3 == 0, ROWS % 5 > 0
SPLIT = balanced_split(LABELS, {"val": 40, "test": 60}, rng=1)
HELD_OUT = np.isin(ROWS, [*SPLIT["val"], *SPLIT["test"]])


def drawn(labels=LABELS, **options):
    return list(balanced_indices(labels, 50, rng=0, **options))


def in_blocks(values):
    return da.from_array(values, chunks=70)


@pytest.mark.parametrize("hold_labels", [np.asarray, in_blocks])
@pytest.mark.parametrize("hold_where", [np.asarray, in_blocks])
@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        list,
        tuple,
        pd.Series,
        pa.array,
        in_blocks,
        lambda mask: pd.array(np.where(mask, True, None), "boolean"),
        lambda mask: mask.astype("u1"),
        lambda mask: in_blocks(mask.astype("u1")),
        lambda mask: mask[:, None],
    ],
)
def test_exclude_takes_a_mask(hold, hold_where, hold_labels):
    labels, exclude = hold_labels(LABELS), hold(UNWANTED)
    assert drawn(labels, exclude=exclude) == drawn(where=~UNWANTED)
    assert drawn(labels, exclude=exclude, where=hold_where(WANTED)) == drawn(
        where=WANTED & ~UNWANTED
    )


def test_exclude_takes_a_mask_in_a_file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["mask"] = UNWANTED
        assert drawn(exclude=file["mask"]) == drawn(where=~UNWANTED)


@pytest.mark.parametrize(
    "parts", [list(SPLIT.values()), set(SPLIT.values()), SPLIT.values(), SPLIT]
)
def test_several_selections_mean_their_union(parts):
    assert drawn(exclude=parts) == drawn(where=~HELD_OUT)
    assert drawn(where=parts) == drawn(where=HELD_OUT)


def test_labels_selections_and_masks_can_be_excluded_together():
    expected = drawn(where=~HELD_OUT & ~UNWANTED & (LABELS != 2))
    assert drawn(exclude=[SPLIT["val"], 2, UNWANTED, SPLIT["test"]]) == expected


def test_every_call_leaves_excluded_rows_out():
    options = {"exclude": list(SPLIT.values()), "rng": 1}
    found = [
        balanced_take(ROWS, LABELS, **options).compute(),
        Strata(LABELS, exclude=SPLIT).draw(share_chunks=10, rng=1).indices,
        np.concatenate(list(balanced_split(LABELS, {"a": 0.5, "b": 0.5}, **options).values())),
        next(iter_batches(ROWS, LABELS, 400, **options))[0],
        next(iter_batches({"x": ROWS}, LABELS, 400, **options))[0]["x"],
    ]
    assert [set(rows) for rows in found] == [set(ROWS[~HELD_OUT])] * 5


def test_an_excluded_mask_is_matched_by_dimension_name():
    cube, labels = (xr.DataArray(x.reshape(20, 15), dims=("y", "x")) for x in (ROWS, LABELS))
    sample = balanced_take(cube, labels.T, exclude=(cube % 3 == 0).T)
    assert sample.compute().tolist() == ROWS[~UNWANTED].tolist()


def test_one_or_two_truth_values_are_labels():
    assert drawn(UNWANTED, exclude=[True]) == drawn(UNWANTED, exclude=True)
    assert not UNWANTED[drawn(UNWANTED, exclude=[True])].any()
    assert not LABELS[drawn(exclude=np.array([0, 1]))].min() < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": UNWANTED[1:]}, r"exclude has shape \(299,\)"),
        ({"exclude": UNWANTED[1:] * 1}, r"exclude has shape \(299,\)"),
        ({"exclude": balanced_indices([0, 1])}, r"exclude has shape \(2,\)"),
        ({"exclude": SPLIT["test"].indices}, "Pass the Selection itself"),
        ({"where": [SPLIT["test"], WANTED]}, "only Selections"),
    ],
)
def test_rows_that_do_not_fit_are_refused(options, message):
    with pytest.raises(SamplingError, match=message):
        drawn(**options)
