import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.convert import plan
from dask_sampling.plan.boxes import bounded_reads, times
from dask_sampling.plan.request import box_shape, grid_shape
from dask_sampling.write.zarr_metadata import Chunking


@st.composite
def copies(draw):
    """A grid, the source's chunks, an item's size and a budget."""
    ndim = draw(st.integers(1, 3))

    def lengths(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * ndim))

    chunks = lengths(1, 6)
    shards = times(lengths(1, 3), chunks) if draw(st.booleans()) else None
    grid = plan.clipped(lengths(0, 24), chunks, shards)
    return grid, lengths(1, 24), draw(st.sampled_from([1, 4, 24])), draw(st.integers(1, 20_000))


@given(copies())
def test_every_value_is_in_one_object_of_one_tile_within_the_budget(copy):
    grid, source_chunks, itemsize, budget = copy
    tile = plan.tile_shape(grid, itemsize, source_chunks, budget)
    assert tile == grid.unit or math.prod(tile) * itemsize <= budget
    visits = np.zeros(grid.shape, int)
    for each in plan.tiles(grid, tile):
        in_tile = np.zeros(grid.shape, int)
        for cell in each.objects(grid):
            in_tile[grid.box_of(cell)] += 1
        assert in_tile.sum() == in_tile[each.box].sum() == math.prod(box_shape(each.box))
        visits += in_tile
    assert (visits == 1).all()


@given(copies())
def test_with_room_enough_little_is_decoded_twice(copy):
    grid, source_chunks, itemsize, _ = copy
    tile = plan.tile_shape(grid, itemsize, source_chunks, budget=2**40)
    for length, size, source in zip(grid.shape, tile, source_chunks, strict=True):
        shared = [cut for cut in range(size, length, size) if cut % source]
        assert len(shared) * source <= length / 8


@given(copies(), st.randoms(use_true_random=False))
def test_just_the_objects_that_overlap_written_chunks_are_planned(copy, random):
    grid, source_chunks, itemsize, budget = copy
    source = Chunking(grid.shape, source_chunks)
    cells = [c for c in np.ndindex(grid_shape(grid.shape, source_chunks)) if random.random() < 0.2]
    written = np.zeros(grid.shape, bool)
    for cell in cells:
        written[source.box_of(cell)] = True
    listed = np.array(cells, np.int64).reshape(-1, len(grid.shape))
    objects = plan.objects_touched(grid, source_chunks, listed)
    tile = plan.tile_shape(grid, itemsize, source_chunks, budget)
    tiles = plan.tiles(grid, tile, objects)
    everywhere = np.ndindex(grid_shape(grid.shape, grid.unit))
    expected = [cell for cell in everywhere if written[grid.box_of(cell)].any()]
    assert sorted(cell for each in tiles for cell in each.objects(grid)) == expected
    assert sum(written[each.box].sum() for each in tiles) == written.sum()
    assert all(np.less_equal(box_shape(each.box), tile).all() for each in tiles)


@given(copies())
def test_reads_cover_a_box_and_share_no_source_chunk(copy):
    grid, chunks, _, room = copy
    for tile in plan.tiles(grid, grid.unit)[-3:]:
        visits, seen = np.zeros(grid.shape, int), []
        for part in bounded_reads(tile.box, chunks, room):
            visits[part] += 1
            touched = plan.Tile(part).objects(Chunking(grid.shape, chunks))
            assert len(touched) == 1 or len(touched) * math.prod(chunks) <= room
            seen += touched
        assert len(seen) == len(set(seen))
        assert (visits[tile.box] == 1).all()
        assert visits.sum() == visits[tile.box].size


@given(
    st.lists(st.integers(0, 10**7), min_size=1, max_size=4).map(tuple),
    st.sampled_from([1, 4, 8, 200]),
    st.integers(1, 5000),
)
def test_sampling_chunks_are_small_and_in_bounded_shards(shape, itemsize, source_rows):
    chunks = plan.row_chunks(shape, itemsize, plan.INNER_CHUNK_BYTES)
    row_bytes, chunk_bytes = itemsize * math.prod(shape[1:]), itemsize * math.prod(chunks)
    assert 0 < chunk_bytes <= plan.INNER_CHUNK_BYTES
    if row_bytes > plan.INNER_CHUNK_BYTES:
        assert chunks[0] == 1
        assert chunk_bytes > plan.INNER_CHUNK_BYTES / 4
    elif row_bytes:
        assert chunks[1:] == shape[1:]
    shards = plan.shards_around(shape, chunks, itemsize, (source_rows, *chunks[1:]))
    if shards is not None:
        assert not np.mod(shards, chunks).any()
        assert chunk_bytes < itemsize * math.prod(shards) <= plan.SHARD_BYTES


def test_shards_end_where_source_chunks_end_and_each_is_one_tile():
    shape, source_chunks = (10**6, 100), (1000, 100)
    grid = Chunking(shape, (40, 100), plan.shards_around(shape, (40, 100), 4, source_chunks))
    assert grid.shards[0] % 1000 == 0
    assert plan.tile_shape(grid, 4, source_chunks, 128 << 20) == grid.shards


def test_a_source_in_columns_gets_tiles_as_tall_as_the_budget_allows():
    grid = Chunking((10**6, 100), (40, 100), (40_000, 100))
    assert plan.tile_shape(grid, 4, (10**6, 1), 130_000_000) == (320_000, 100)
