import gc
import weakref

import h5py
import matplotlib
import numpy as np
import pytest

from dask_sampling import SamplingError, balanced_indices, explain, open_array, take
from tests.arrays import positional

matplotlib.use("agg")
ROWS = [5, 7, 7, 250, 990]


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "<b>data.h5", "w") as file:
        file.create_dataset("x", data=positional((1000, 8)), chunks=(100, 4), compression="gzip")
        file.create_dataset("columns", (10**6, 8), "f4", chunks=(10**6, 1), compression="gzip")
    return tmp_path / "<b>data.h5"


def test_the_plan_is_that_of_the_graph_and_reads_nothing(path, no_compute):
    with no_compute():
        sample = take(open_array(path, "x"), ROWS, parallelism=3)
        plan = explain(sample)
    assert (plan.path, plan.reason, plan.chunks_touched, plan.chunks_total) == (
        "direct",
        None,
        6,
        20,
    )
    assert [(task.num_rows, task.size_bytes) for task in plan.tasks] == [(2, 64), (1, 32), (1, 32)]
    assert sum(key[0].startswith("read-rows") for key in sample.dask) == 3
    for task in plan.tasks:
        assert (task.schema.dtype, task.schema.row_shape) == (np.dtype("i4"), (8,))
        assert (task.input_files, task.exec_stats) == ((str(path),), None)
    assert "Hint" not in repr(plan)


def test_analyze_measures_each_task_on_the_scheduler_in_use(path, cluster):
    plan = explain(take(open_array(path, "x"), ROWS, parallelism=3), analyze=True)
    with h5py.File(path) as file:
        smallest = min(file["x"].id.get_chunk_info(index).size for index in range(20))
    for stats in (task.exec_stats for task in plan.tasks):
        assert stats.chunks_decoded == 2
        assert 2 * smallest <= stats.bytes_read < path.stat().st_size / 3
        assert min(stats.wall_s, stats.cpu_s) > 0
    assert "decoded" in repr(plan)


def test_the_general_path_counts_blocks_and_says_why(path):
    darr = open_array(path, "x", chunks=(200, 4)).map_blocks(np.sort)
    plan = explain(take(darr, ROWS), analyze=True)
    assert (plan.path, plan.chunks_touched, plan.chunks_total) == ("general", 6, 10)
    assert [task.exec_stats.chunks_decoded for task in plan.tasks] == [4, 4, 4]
    assert "'sort'" in plan.reason
    assert "19.2 kB" in plan.reason  # six blocks of 3200 bytes


def test_a_costly_layout_points_to_the_converter(path):
    assert "to_zarr" in repr(explain(take(open_array(path, "columns"), ROWS)))


def test_names_stay_text_in_html(path):
    html = explain(take(open_array(path, "x"), ROWS))._repr_html_()
    assert "&lt;b&gt;data.h5" in html
    assert "<b>" not in html


def test_the_plot_shows_the_touched_chunks(path):
    axes = explain(take(open_array(path, "x"), ROWS)).plot()
    assert np.flatnonzero(axes.patches[0].get_data().values).tolist() == [0, 2, 9]


def test_anything_but_a_fresh_sample_is_refused(path):
    sample = take(open_array(path, "x"), ROWS)
    others = [sample.compute(), sample.persist(), sample + 1, sample]
    sample[0] = 1
    for other in others:
        with pytest.raises(SamplingError, match="just as take"):
            explain(other)


def test_a_plan_goes_with_its_sample(path):
    selection = balanced_indices(np.arange(1000) % 3, 6, rng=0)
    sample, kept_for_hints = take(open_array(path, "x"), selection), weakref.ref(selection)
    del selection
    gc.collect()
    assert kept_for_hints() is not None
    del sample
    gc.collect()
    assert kept_for_hints() is None
