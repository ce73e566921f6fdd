"""TIFF files give tifffile's values, and rioxarray's arrays give rasterio's."""

import h5py
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import tifffile
import zarr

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
    to_zarr,
    window_view,
)
from tests.arrays import assert_same, positional, windows_of
from tests.internals import run_command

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


SINUSOIDAL = "+proj=sinu +R=6371007.181 +units=m"
ROTATED = GRID @ GRID.rotation(20)


@pytest.mark.parametrize("data", ["ours", "lazy"])
@pytest.mark.parametrize("crs", [SINUSOIDAL, "EPSG:32633+5773"])
def test_a_system_without_one_code_is_compared(tmp_path, crs, data):
    cover = open_array(geotiff(tmp_path / "cover.tif", COVER, crs=crs))
    imagery = OPENERS[data](geotiff(tmp_path / "a.tif", BANDS, crs=crs))
    assert balanced_take(imagery, cover, 9).size == 36
    other = OPENERS[data](geotiff(tmp_path / "b.tif", BANDS, crs=f"{SINUSOIDAL} +lon_0=9"))
    with pytest.raises(SamplingError, match="CRS"):
        balanced_take(other, cover)


@pytest.mark.parametrize("other", [GRID, ROTATED @ GRID.translation(3, 0)])
def test_rotated_grids_are_compared(tmp_path, other):
    cover = open_array(geotiff(tmp_path / "cover.tif", COVER, transform=ROTATED))
    assert balanced_take(geotiff(tmp_path / "a.tif", BANDS, transform=ROTATED), cover, 9).size == 36
    with pytest.raises(SamplingError, match="rotated"):
        balanced_take(geotiff(tmp_path / "b.tif", BANDS, transform=other), cover)


def test_a_function_of_a_map_keeps_its_grid(maps, tmp_path):
    other = open_array(geotiff(tmp_path / "other.tif", COVER, crs="EPSG:32634"))
    for labels, where in [(open_array(maps[1]), other > 0), (other.rechunk(50).astype("i4"), None)]:
        with pytest.raises(SamplingError, match="CRS"):
            balanced_take(maps[0], labels, where=where)


@pytest.mark.parametrize("read", [open_array, read_labels])
def test_joined_maps_keep_their_grid(tmp_path, read):
    def halves(name, values):
        at = {top: GRID @ GRID.translation(0, top) for top in (0, 100)}
        paths = {top: tmp_path / f"{name}{top}.tif" for top in at}
        return [geotiff(paths[t], values[:, t : t + 100], transform=at[t]) for t in at]

    cover, bands = halves("cover", COVER), halves("bands", BANDS)
    drawn = balanced_indices(read(cover), 9)
    assert_same(balanced_take(bands, drawn).compute(), BANDS[:, *drawn.coords].T)
    with pytest.raises(SamplingError, match="'y' coordinates"):
        balanced_take(bands[::-1], drawn)
    beside = geotiff(tmp_path / "east.tif", COVER, transform=GRID @ GRID.translation(300, 0))
    with pytest.raises(SamplingError, match="cannot be joined"):
        read([cover[0], beside])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("i2", {"nodata": 32767, "sparse_ok": True}),
        ("f4", {"nodata": float(np.finfo("f4").min), "sparse_ok": True}),
        ("f4", {"nodata": np.nan, "compress": "lerc"}),
    ],
)
def test_missing_pixels_that_are_not_stored_are_nodata(tmp_path, dtype, options):
    values = np.where(np.arange(300) < 150, options["nodata"], COVER.astype(dtype))
    darr = open_array(geotiff(tmp_path / "a.tif", values, **options))
    assert_same(darr.compute(), values[0])
    assert balanced_indices(darr, exclude=[None]).sizes.sum() == 200 * 150


def test_a_mask_band_is_neither_ignored_nor_dropped(tmp_path):
    with rasterio.open(path := geotiff(tmp_path / "a.tif", COVER), "r+") as file:
        file.write_mask(COVER[0] > 0)
    assert_same(open_array(path, "mask").compute(), COVER[0] > 0)
    for call in (lambda: balanced_indices(open_array(path)), lambda: read_labels(path)):
        with pytest.raises(SamplingError, match="mask band"):
            call()
    with pytest.raises(SamplingError, match="/mask: it is another image"):
        to_zarr(path, tmp_path / "a.zarr")
    assert not to_zarr(path, tmp_path / "a.zarr", dataset="0").skipped


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_converted_map_keeps_its_grid_and_its_descriptions(maps, tmp_path, zarr_format):
    with rasterio.open(maps[0], "r+") as file:
        file.scales, file.descriptions = (0.5, 1, 1, 1), ("blue", "green", "red", "infrared")
    to_zarr(maps[0], whole := tmp_path / "a.zarr", zarr_format=zarr_format)
    attrs = zarr.open_array(whole).attrs
    assert (attrs["scale_factor"], "infrared" in attrs["GDAL_METADATA"]) == ([0.5, 1, 1, 1], True)
    cover = open_array(maps[1])
    drawn = balanced_indices(cover, 9, exclude=[None])
    assert_same(balanced_take(whole, drawn).compute(), BANDS[:, *drawn.coords].T)
    to_zarr(open_array(maps[0])[20:], part := tmp_path / "b.zarr", zarr_format=zarr_format)
    assert balanced_take(part, cover[20:], 9, exclude=[None]).size == 36
    with pytest.raises(SamplingError, match="'y' coordinates"):
        balanced_take(part, cover[:-20])


def test_the_axes_of_a_microscope_image_have_names(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, BANDS, metadata={"axes": "CYX"}, **GREY)
    assert window_view(open_array(path), 3, axis=("y", "x")).shape == (200, 300, 4, 3, 3)


def test_the_command_line_samples_pixels_by_a_map(maps, tmp_path):
    files, out = [str(maps[0]), "--labels", str(maps[1])], tmp_path / "s.h5"
    options = ["-n", "30", "--exclude", "", "--share-chunks", "-o", str(out)]
    assert run_command(["sample", *files, *options]).exit_code == 0
    with h5py.File(out) as saved:
        flat = saved["indices"][:]
        assert_same(saved["rows"][:], BANDS.reshape(4, -1)[:, flat].T)
        assert_same(saved["labels"][:], COVER.ravel()[flat])
    assert f"{(COVER == 3).sum():,}" in run_command(["info", *files]).stdout
