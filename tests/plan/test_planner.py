from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.plan.request import Points, chunk_groups, sort_points, touched_cells
from dask_sampling.plan.routes import block_starts, route_blocks
from dask_sampling.plan.tasks import ReadCost, TaskLimits, block_rows, split_tasks

ascending = st.lists(st.integers(0, 30), max_size=80).map(lambda some: np.sort(np.array(some, int)))


@given(ascending, st.booleans(), st.integers(1, 9), st.integers(1, 30))
def test_tasks_cover_the_points_keep_chunks_whole_and_stay_small(groups, divisible, cores, most):
    bounds = split_tasks(groups, ReadCost(1, 0.1, divisible), TaskLimits(cores, most)).tolist()
    assert (bounds[0], bounds[-1]) == (0, len(groups))
    for low, high in pairwise(bounds):
        assert low < high
        assert high - low <= most or (not divisible and groups[low] == groups[high - 1])
        assert divisible or not low or groups[low - 1] != groups[low]


def test_tasks_are_balanced_by_cost_and_not_by_rows():
    groups = np.concatenate([np.zeros(1000, int), np.arange(1, 100)])
    assert split_tasks(groups, ReadCost(1, 0), TaskLimits(2, 10**6)).tolist() == [0, 1049, 1099]


def test_blocks_are_even_and_come_in_whole_rounds():
    assert [block_rows(1001, TaskLimits(cores, 400)) for cores in (1, 2, 64)] == [334, 251, 334]
    assert block_rows(400, TaskLimits(2, 400)) == 400


@given(ascending, st.booleans(), st.integers(1, 9), st.integers(1, 30))
def test_only_a_task_of_one_chunk_feeds_two_blocks(groups, divisible, cores, most):
    limits = TaskLimits(cores, most)
    breaks = block_starts(len(groups), None, block_rows(len(groups), limits))
    bounds = split_tasks(groups, ReadCost(1, 0.1, divisible), limits, breaks).tolist()
    for low, high in pairwise(bounds):
        is_shared = any(low < start < high for start in breaks)
        assert not is_shared or (not divisible and groups[low] == groups[high - 1])


def test_little_work_is_one_task_unless_more_are_asked_for():
    groups, cost = np.arange(100), ReadCost(1e-6, 0)
    assert len(split_tasks(groups, cost, TaskLimits(8, 10**6))) == 2
    assert len(split_tasks(groups, cost, TaskLimits(8, 10**6, exact=True))) == 9


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=40))
def test_points_sort_by_chunk_and_can_be_put_back(pairs):
    shape, chunks = (10, 4, 10), (3, 2, 4)
    given_points = Points((0, 2), tuple(np.array(pairs).T))
    points, inverse = sort_points(given_points, lambda some: chunk_groups(some, shape, chunks))
    assert list(zip(*points[inverse].coords, strict=True)) == pairs
    assert len(points) == len(set(pairs))
    assert (np.diff(chunk_groups(points, shape, chunks)) >= 0).all()
    cells = sorted(map(tuple, touched_cells(points, shape, chunks).tolist()))
    assert cells == sorted({(i // 3, j, k // 4) for i, k in pairs for j in (0, 1)})


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=80), st.integers(1, 20), st.integers(1, 20)
)
def test_routes_rebuild_the_callers_order_and_send_no_row_twice(rows, task_rows, block_rows):
    points, inverse = sort_points(Points.along(0, rows), lambda some: some.coords[0])
    bounds = np.append(np.arange(0, len(points), task_rows), len(points))
    pieces, rebuilt = np.split(points.coords[0], bounds[1:-1]), []
    for route in route_blocks(bounds, inverse, block_rows):
        joined = np.concatenate([pieces[share.task][share.rows] for share in route.shares])
        assert len(set(joined)) == len(joined) <= route.size <= block_rows
        rebuilt += (joined if route.order is None else joined[route.order]).tolist()
    assert rebuilt == rows
