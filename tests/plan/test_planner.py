from itertools import pairwise, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.plan.answers import Pieces, Stitch
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Request
from dask_sampling.plan.tasks import ReadCost, TaskLimits, Work, block_rows, route, split_tasks
from tests.arrays import assert_same, positional

ascending = st.lists(st.integers(0, 30), max_size=80).map(lambda some: np.sort(np.array(some, int)))


@given(ascending, st.booleans(), st.integers(1, 9), st.integers(1, 30))
def test_tasks_cover_the_points_keep_chunks_whole_and_stay_small(groups, divisible, cores, most):
    bounds = split_tasks(
        [Work(groups, ReadCost(1, 0.1, divisible), 1)], TaskLimits(cores, most)
    ).tolist()
    assert (bounds[0], bounds[-1]) == (0, len(groups))
    for low, high in pairwise(bounds):
        assert low < high
        assert high - low <= most or (not divisible and groups[low] == groups[high - 1])
        assert divisible or not low or groups[low - 1] != groups[low]


def test_tasks_are_balanced_by_cost_and_not_by_rows():
    groups = np.concatenate([np.zeros(1000, int), np.arange(1, 100)])
    assert split_tasks(
        [Work(groups, ReadCost(1, 0), 1)], TaskLimits(2, 10**6, exact=True)
    ).tolist() == [
        0,
        1049,
        1099,
    ]


def test_blocks_are_even_and_come_in_whole_rounds():
    assert [block_rows(1001, 1, TaskLimits(cores, 400)) for cores in (1, 2, 64)] == [334, 251, 334]
    assert block_rows(400, 1, TaskLimits(2, 400)) == 400


@given(ascending, st.booleans(), st.integers(1, 9), st.integers(1, 30))
def test_only_a_task_of_one_chunk_feeds_two_blocks(groups, divisible, cores, most):
    limits = TaskLimits(cores, most)
    breaks = range(len(groups))[:: block_rows(len(groups), 1, limits)]
    bounds = split_tasks(
        [Work(groups, ReadCost(1, 0.1, divisible), 1)], limits, breaks, len(breaks)
    ).tolist()
    for low, high in pairwise(bounds):
        is_shared = any(low < start < high for start in breaks)
        assert not is_shared or (not divisible and groups[low] == groups[high - 1])


def test_little_work_is_one_task_unless_more_are_asked_for():
    groups, cost = np.arange(100), ReadCost(1e-6, 0)
    assert len(split_tasks([Work(groups, cost, 1)], TaskLimits(8, 10**6))) == 2
    assert len(split_tasks([Work(groups, cost, 1)], TaskLimits(8, 10**6, exact=True))) == 9


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=40))
def test_points_sort_by_chunk_and_can_be_put_back(pairs):
    grid, (first, last) = Grid((10, 4, 10), (3, 2, 4)), np.array(pairs).T
    points, inverse = grid.sort(Request.at({0: first, 2: last}, grid.shape))
    restored = points if inverse is None else points[inverse]
    assert list(zip(*restored.positions, strict=True)) == pairs
    assert len(points) == len(set(pairs))
    assert (np.diff(grid.groups(points)) >= 0).all()
    cells = sorted(map(tuple, grid.touched(points).tolist()))
    assert cells == sorted({(i // 3, j, k // 4) for i, k in pairs for j in (0, 1)})


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=80), st.integers(1, 20), st.integers(1, 20)
)
def test_routes_rebuild_the_callers_order_and_send_no_row_twice(rows, task_rows, block_rows):
    distinct, inverse = Request.at({0: np.array(rows)}, (51,)).distinct()
    held = [*range(0, len(distinct), task_rows), len(distinct)]
    results, rebuilt = np.split(distinct.starts[0], held[1:-1]), []
    for each in route(held, inverse, [*range(0, len(rows), block_rows), len(rows)], 0):
        joined = np.concatenate([results[share.result][share.rows] for share in each.shares])
        assert len(set(joined)) == len(joined) <= block_rows
        rebuilt += (joined if each.order is None else joined[each.order]).tolist()
    assert rebuilt == rows


@given(data=st.data(), uncompressed=st.booleans())
def test_pieces_lie_in_one_block_each_and_make_up_their_boxes(data, uncompressed):
    def each_up_to(limits):
        return tuple(data.draw(st.integers(1, most)) for most in limits)

    values = positional((11, 5, 13))
    chunks, size = each_up_to((12, 6, 14)), each_up_to(values.shape)
    grid, rng = (
        Grid(values.shape, chunks, each_up_to(chunks), uncompressed),
        np.random.default_rng(0),
    )
    request = Request(
        (rng.integers(12 - size[0], size=9), 0, rng.integers(14 - size[2], size=9)), size
    )
    pieces, padded = grid.cut(request) or [Pieces.whole(request)], np.pad(values, (0, 14))
    for some, axis in product(pieces, request.axes):
        within = some.request.starts[axis] % chunks[axis] % grid.blocks[axis]
        assert (within + some.request.size[axis] <= grid.blocks[axis]).all()
    expected = [
        values[i:, :, k:][*map(slice, size)] for i, k in zip(*request.positions, strict=True)
    ]
    answers = [some.request.pick(padded) for some in pieces]
    assert_same(Stitch(request.shape, pieces)(*answers), np.stack(expected))


def test_a_task_may_span_many_sources():
    works = [Work(np.arange(3), ReadCost(1, 0), 1)] * 10
    assert split_tasks(works, TaskLimits(2, 100, exact=True)).tolist() == [0, 15, 30]
