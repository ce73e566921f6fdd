"""The allow-list of Zarr layouts that are decoded outside zarr, judged from the JSON metadata."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.points import Shape
from dask_sampling.storage.codecs.base import Decoder, NotOnAllowList, Plain
from dask_sampling.storage.codecs.checksums import Verified, crc32c_holds
from dask_sampling.storage.codecs.compressed import Inflate, Zstd

Json = dict[str, Any]
_COMPRESSORS = ("zstd", "gzip", "zlib", "blosc")


@dataclass(frozen=True)
class Sharding:
    """How many inner chunks a shard has on each axis, and how its index is stored."""

    grid: Shape
    index_at_end: bool
    index_checksum: bool


@dataclass(frozen=True)
class Encoding:
    """How chunks are named, laid out and compressed."""

    key_prefix: str
    separator: str
    layout: ChunkLayout
    stored_dtype: np.dtype
    compressor: str | None
    checksum: bool = False
    sharding: Sharding | None = None

    def decoder(self) -> Decoder:
        decoder: Decoder = Plain()
        if self.compressor == "blosc":
            from dask_sampling.storage.codecs.blosc import Blosc

            decoder = Blosc()
        elif self.compressor == "zstd":
            decoder = Zstd()
        elif self.compressor:
            decoder = Inflate(gzip=self.compressor == "gzip")
        return Verified(decoder, crc32c_holds) if self.checksum else decoder


def encoding_of(document: Json, dtype: np.dtype) -> Encoding | str:
    """Return the encoding of an array whose metadata zarr has accepted, or why zarr must decode."""
    try:
        return (_format_2 if document["zarr_format"] == 2 else _format_3)(document, dtype)
    except NotOnAllowList as refusal:
        return f"zarr decodes {refusal}"
    except (KeyError, TypeError):
        return "zarr decodes metadata of an unfamiliar form"


def codec_names(value: Any) -> Iterator[str]:
    """Yield the name of every codec in some metadata, those inside shards included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from codec_names(item)
    elif isinstance(value, dict):
        yield from (str(value[key]) for key in ("id", "name") if key in value)
        for key in ("filters", "compressor", "codecs", "index_codecs", "configuration"):
            yield from codec_names(value.get(key))


def _format_2(document: Json, dtype: np.dtype) -> Encoding:
    compressor = document["compressor"]["id"] if document.get("compressor") else None
    if document.get("filters") or compressor not in (None, *_COMPRESSORS):
        raise NotOnAllowList(f"the codecs {', '.join(codec_names(document))}")
    if dtype.kind not in "biufcmMSU" or not dtype.itemsize:
        raise NotOnAllowList(f"the dtype {dtype}")
    if dtype.kind in "mM" and document["fill_value"] is None:
        raise NotOnAllowList("times with no fill value")
    chunks = tuple(document["chunks"])
    order = tuple(reversed(range(len(chunks)))) if document["order"] == "F" else None
    layout = ChunkLayout(chunks, dtype.itemsize, order)
    return Encoding("", document.get("dimension_separator") or ".", layout, dtype, compressor)


def _format_3(document: Json, dtype: np.dtype) -> Encoding:
    grid, keys, codecs = document["chunk_grid"], document["chunk_key_encoding"], document["codecs"]
    plain_keys = keys["name"] in ("default", "v2") and not document.get("storage_transformers")
    if grid["name"] != "regular" or not plain_keys:
        raise NotOnAllowList("this chunk grid, or these chunk keys")
    # Structs are left out, as one release of zarr does not record their byte order.
    if dtype.kind not in "biufcmM":
        raise NotOnAllowList(f"the dtype {dtype}")
    chunks, sharding = tuple(grid["configuration"]["chunk_shape"]), None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        inner = codecs[0]["configuration"]
        sharding = _sharding(inner, chunks)
        chunks, codecs = tuple(inner["chunk_shape"]), inner["codecs"]
    settings = {codec["name"]: codec.get("configuration") or {} for codec in codecs}
    compressor = next((name for name in _COMPRESSORS if name in settings), None)
    allowed = [name for name in ("transpose", "bytes", compressor, "crc32c") if name in settings]
    if [codec["name"] for codec in codecs] != allowed or "bytes" not in settings:
        raise NotOnAllowList(f"the codecs {', '.join(codec_names(document))}")
    order = tuple(settings["transpose"]["order"]) if "transpose" in settings else None
    separator = keys.get("configuration", {}).get("separator", ".")
    if keys["name"] == "default":
        separator = keys.get("configuration", {}).get("separator", "/")
    return Encoding(
        key_prefix=f"c{separator}" if keys["name"] == "default" else "",
        separator=separator,
        layout=ChunkLayout(chunks, dtype.itemsize, order),
        # The codec, not the array's dtype, has the stored byte order.
        stored_dtype=dtype.newbyteorder(">" if settings["bytes"].get("endian") == "big" else "<"),
        compressor=compressor,
        checksum="crc32c" in settings,
        sharding=sharding,
    )


def _sharding(settings: Json, shard_shape: Shape) -> Sharding:
    index_codecs = settings["index_codecs"]
    names = [codec["name"] for codec in index_codecs]
    little = index_codecs[0].get("configuration", {}).get("endian") == "little"
    steps = list(map(divmod, shard_shape, settings["chunk_shape"]))
    if (
        names not in (["bytes"], ["bytes", "crc32c"])
        or not little
        or any(rest for _, rest in steps)
    ):
        raise NotOnAllowList("this shard index")
    at_end = settings.get("index_location", "end") == "end"
    return Sharding(tuple(count for count, _ in steps), at_end, "crc32c" in names)
