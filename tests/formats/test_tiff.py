"""TIFF files give tifffile's values, and rioxarray's arrays give rasterio's."""

import h5py
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import tifffile

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_take,
    explain,
    open_array,
    read_labels,
    save_sample,
    subset,
    take,
    take_points,
    window_view,
)
from tests.arrays import assert_same, positional, windows_of

RNG = np.random.default_rng(0)
RGB = {"photometric": "rgb"}
GREY = {"photometric": "minisblack"}
TILES = {"tile": (32, 48)}
FILES = {
    "uncompressed": ((70, 100), "u2", {}),
    "big-endian strips": (
        (70, 100),
        "i4",
        {"byteorder": ">", "rowsperstrip": 9, "compression": "lzw"},
    ),
    "big-endian flat": ((70, 100), "f8", {"byteorder": ">"}),
    "plain tiles": ((70, 100), "u1", TILES),
    "predictor": ((70, 100, 3), "u2", {**RGB, **TILES, "compression": "zlib", "predictor": True}),
    "floats": (
        (70, 100),
        "f4",
        {**TILES, "compression": "zstd", "predictor": True, "bigtiff": True},
    ),
    "planes": (
        (3, 70, 100),
        "u1",
        {**RGB, **TILES, "planarconfig": "separate", "compression": "lzma"},
    ),
    "jpeg": ((70, 100, 3), "u1", {**RGB, **TILES, "compression": "jpeg"}),
    "jpeg strips": ((70, 100, 3), "u1", {**RGB, "rowsperstrip": 16, "compression": "jpeg"}),
    "webp": ((70, 100, 3), "u1", {**RGB, **TILES, "compression": "webp"}),
    "jpeg 2000": ((70, 100), "u2", {**TILES, "compression": "jpeg2000"}),
    "bits": ((70, 101), "?", {"rowsperstrip": 8, "compression": "packbits"}),
    "pages": ((2, 5, 1, 70, 100), "i2", {**GREY, **TILES, "compression": "zlib"}),
    "volume": ((40, 70, 50), "u1", {**GREY, "tile": (16, 32, 32), "volumetric": True}),
    "imagej": ((5, 2, 70, 100), "u2", {"imagej": True, "truncate": True}),
    "ome": ((5, 2, 70, 100), "u2", {**GREY, **TILES, "ome": True, "compression": "zlib"}),
    "one row of tiles": ((1, 100), "u1", {**TILES, "compression": "zlib"}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_what_tifffile_reads(name, tmp_path):
    (shape, dtype, options), path = FILES[name], tmp_path / "image"
    tifffile.imwrite(path, positional(shape, dtype), **options)
    expected, darr = tifffile.imread(path), open_array(path)
    assert_same(darr.compute(), expected)
    coords = tuple(np.append(RNG.integers(n, size=20), n - 1) for n in expected.shape)
    assert_same(take_points(darr, *coords).compute(), expected[coords])
    sample = take(darr, [-1, 0], axis=-2)
    assert_same(sample.compute(), expected.take([-1, 0], -2))
    assert (explain(sample).reason is None) == (name != "one row of tiles")


def test_dataset_picks_a_series_or_a_level(tmp_path):
    big, other = positional((64, 96), "u2"), positional((20, 30), "u1")
    with tifffile.TiffWriter(tmp_path / "two.ome.tif", ome=True) as file:
        file.write(big, subifds=1, **TILES)
        file.write(big[::2, ::2], subfiletype=1, **TILES)
        file.write(other)
    for dataset, expected in {
        None: big,
        "0": big,
        "0/1": big[::2, ::2],
        "1": other,
        "1/0": other,
    }.items():
        assert_same(open_array(tmp_path / "two.ome.tif", dataset).compute(), expected)
    with pytest.raises(SamplingError, match="no dataset '2'"):
        open_array(tmp_path / "two.ome.tif", "2")


BANDS = positional((4, 200, 300), "u2")
COVER = RNG.choice([0, 1, 2, 3], (1, 200, 300), p=[0.1, 0.8, 0.09, 0.01]).astype("u1")
GRID = rasterio.Affine(30, 0, 500_000, 0, -30, 6_000_000)


def geotiff(path, values, *, tags=None, scale=None, **options):
    count, height, width = values.shape
    tiles = {"tiled": True, "blockxsize": 64, "blockysize": 32, "compress": "deflate"}
    options = {"crs": "EPSG:32633", "transform": GRID, **tiles, **options}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=values.dtype, **options
    ) as file:
        file.update_tags(**tags or {})
        file.write(values)
        if scale:
            file.scales, file.offsets = [scale] * count, [-3.5] * count
    return path


@pytest.fixture
def maps(tmp_path):
    return geotiff(tmp_path / "bands.tif", BANDS), geotiff(tmp_path / "cover.tif", COVER, nodata=0)


OPENERS = {
    "ours": open_array,
    "lazy": rioxarray.open_rasterio,
    "dask": lambda path: rioxarray.open_rasterio(path, chunks={"y": 90}),
    "masked": lambda path: rioxarray.open_rasterio(path, chunks=True, masked=True),
}


@pytest.mark.parametrize("labels", [*OPENERS, "read"])
@pytest.mark.parametrize("data", OPENERS)
def test_a_band_of_labels_samples_imagery_and_leaves_out_nodata(maps, data, labels):
    imagery, cover = OPENERS[data](maps[0]), OPENERS.get(labels, read_labels)(maps[1])
    options = {"N": 60, "exclude": [None], "rng": 0}
    sample = balanced_take(imagery, cover, share_chunks=True, **options)
    expected = balanced_indices(COVER[0], 60, exclude=[0], share_chunks=(32, 64), rng=0)
    pixels = sample.compute() if data == "ours" else sample.compute().T
    assert pixels.tolist() == BANDS[:, *expected.coords].T.tolist()
    assert (explain(sample).path, explain(sample).reason) == ("direct", None)
    drawn = balanced_indices(cover, **options)
    table = drawn.to_frame()
    rows, columns = rasterio.transform.rowcol(GRID, table["x"], table["y"])
    assert COVER[0, rows, columns].tolist() == table["label"].tolist()
    if data != "ours":
        assert subset(imagery, drawn).values.tolist() == BANDS[:, rows, columns].tolist()


@pytest.mark.parametrize("labels", ["ours", "lazy", "read"])
@pytest.mark.parametrize("data", ["ours", "dask"])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"crs": "EPSG:32634"}, "CRS"),
        ({"transform": GRID @ GRID.translation(1, 0)}, "'x' coordinates"),
    ],
)
def test_maps_on_different_grids_are_refused(maps, data, labels, other, message):
    cover = OPENERS.get(labels, read_labels)(geotiff(maps[1], COVER, **other))
    with pytest.raises(SamplingError, match=message):
        balanced_take(OPENERS[data](maps[0]), cover)


@pytest.mark.parametrize("tags", [{"AREA_OR_POINT": "Point"}, {}])
def test_pixels_lie_where_gdal_puts_them(tmp_path, tags):
    grid = rasterio.Affine(0.00025, 0, 11.3, 0, -0.00025, 47.7)
    path = geotiff(tmp_path / "a.tif", COVER, tags=tags, crs="EPSG:4326", transform=grid)
    assert balanced_take(rioxarray.open_rasterio(path), open_array(path), 9).size == 9


NEAR = np.float32(-9999) + np.arange(-9, 10, dtype="f4") * np.spacing(np.float32(9999))


@pytest.mark.parametrize(
    ("values", "options", "is_direct"),
    [
        (BANDS, {"nodata": 7, "interleave": "band", "scale": 0.01}, True),
        (BANDS.astype("i4"), {"tiled": False, "compress": "lzw", "predictor": 2}, True),
        (np.resize(NEAR, (1, 200, 300)), {"nodata": -9999}, True),
        (np.resize(NEAR, (1, 200, 300)).astype("f8"), {"nodata": -9999}, True),
        (np.where(BANDS % 7, BANDS, np.nan), {"nodata": np.nan}, True),
        (
            np.where(np.arange(300) < 128, 9, COVER).astype("u1"),
            {"nodata": 9, "sparse_ok": True},
            True,
        ),
        (BANDS[:3].astype("u1"), {"compress": "jpeg", "photometric": "ycbcr"}, False),
        (BANDS.astype("u1"), {"photometric": "rgb", "alpha": "yes"}, None),
    ],
    ids=["packed", "strips", "near nodata", "doubles", "nan", "sparse", "jpeg", "alpha"],
)
@pytest.mark.parametrize(
    "mode", [{}, {"masked": True}, {"mask_and_scale": True, "chunks": True}], ids=str
)
def test_rioxarray_gives_what_rasterio_reads(tmp_path, values, options, is_direct, mode):
    path = geotiff(tmp_path / "a.tif", values, **options)
    raster, expected = (
        rioxarray.open_rasterio(path, **mode),
        rioxarray.open_rasterio(path, **mode).values,
    )
    sample = take(raster, [199, 0, 77], axis=1)
    assert_same(sample.compute(), expected[:, [199, 0, 77]])
    assert (explain(sample).reason is None) == (not mode if is_direct is None else is_direct)
    shared = balanced_indices(np.zeros((200, 300)), share_chunks=(32, 64), rng=0)
    found = balanced_take(raster, np.zeros((200, 300)), axis=(1, 2), share_chunks=True, rng=0)
    if options.get("tiled", True):
        assert_same(found.compute(), expected[:, *shared.coords])


def test_a_cloud_optimised_file_costs_its_touched_tiles(tmp_path, http_server, cluster):
    values = RNG.integers(2**16, size=(2, 1024, 1024), dtype="u2")
    rasterio.shutil.copy(
        geotiff(tmp_path / "a.tif", values), tmp_path / "cog.tif", driver="COG", blocksize=128
    )
    url = http_server.url("cog.tif")
    assert_same(
        take_points(open_array(url), [1000, 3], [5, 700]).compute(),
        values[:, [1000, 3], [5, 700]].T,
    )
    assert http_server.bytes_sent < (tmp_path / "cog.tif").stat().st_size / 8
    assert_same(open_array(url, "2").compute(), tifffile.imread(tmp_path / "cog.tif", level=2))


@pytest.mark.parametrize("data", ["ours", "lazy"])
def test_windows_go_along_named_dimensions(maps, data):
    imagery = OPENERS[data](maps[0])
    patches, drawn = (
        window_view(imagery, 9, axis=("y", "x")),
        balanced_indices(open_array(maps[1]), 9, exclude=[None]),
    )
    found = balanced_take(patches, drawn).compute()
    expected = windows_of(BANDS, (9, 9), (1, 2), (4, 4))[drawn.coords]
    assert_same(np.moveaxis(found, 3, 1) if data == "ours" else found, expected)
    with pytest.raises(SamplingError, match="no dimension 'lat'"):
        window_view(imagery, 9, axis="lat")


def test_a_saved_sample_keeps_nodata_and_packing(tmp_path):
    path = geotiff(tmp_path / "a.tif", COVER, nodata=0, scale=0.5)
    save_sample(tmp_path / "s.h5", path, balanced_indices(np.zeros((200, 300)), 9), axis=(0, 1))
    with h5py.File(tmp_path / "s.h5") as saved:
        assert dict(saved["rows"].attrs) == {"nodata": 0, "scale_factor": 0.5, "add_offset": -3.5}
