"""Turns the ``compressors`` argument into codecs, and describes those in either Zarr format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numcodecs
from numcodecs.abc import Codec

from dask_sampling.errors import ArgumentError

Json = dict[str, Any]

_BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0}
_BY_NAME: dict[str, list[Json]] = {
    "auto": [_BLOSC],
    "blosc": [_BLOSC],
    "lz4": [_BLOSC | {"cname": "lz4", "clevel": 5}],
    "zstd": [{"id": "zstd", "level": 3}],
    "gzip": [{"id": "gzip", "level": 5}],
    "none": [],
}
_LOSSLESS = ("blosc", "zstd", "gzip", "crc32c", "zlib", "lz4", "bz2", "lzma")
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BLOSC_LONGEST_ITEM = 255


def parse_compressors(compressors: object, zarr_format: int) -> tuple[Json, ...]:
    """Return the numcodecs configuration of each compressor, in the order of writing."""
    given = compressors if isinstance(compressors, list | tuple) else [compressors]
    configs = [config for item in given if item is not None for config in _configs(item)]
    if zarr_format == 2 and len(configs) > 1:
        raise ArgumentError("Zarr format 2 holds one compressor. Pass one, or zarr_format=3.")
    return tuple(configs)


def codecs_for(configs: Sequence[Json], itemsize: int) -> list[Codec]:
    """Return the codecs for chunks whose items have this size."""
    return [numcodecs.get_codec(_for_items(config, itemsize)) for config in configs]


def format_2(config: Json) -> Json:
    # Readers that predate zstd's checksum option refuse the key.
    return {key: value for key, value in config.items() if (key, value) != ("checksum", False)}


def format_3(config: Json, itemsize: int) -> Json:
    settings = _for_items(config, itemsize)
    name = settings.pop("id")
    if name == "crc32c":
        return {"name": name}
    if name == "blosc":
        settings["shuffle"] = _SHUFFLES[settings["shuffle"]]
    standard = name in ("blosc", "zstd", "gzip")
    return {"name": name if standard else f"numcodecs.{name}", "configuration": settings}


def _for_items(config: Json, itemsize: int) -> Json:
    if config["id"] != "blosc":
        return dict(config)
    typesize = itemsize if itemsize <= _BLOSC_LONGEST_ITEM else 1
    # Format 3 has no word for numcodecs' automatic shuffle.
    automatic = 2 if typesize == 1 else 1
    shuffle = automatic if config["shuffle"] == -1 else config["shuffle"]
    return config | {"typesize": typesize, "shuffle": shuffle}


def _configs(item: Any) -> list[Json]:
    try:
        configs = _BY_NAME[item] if isinstance(item, str) else [_numcodecs_form(item)]
        return [_checked(config) for config in configs]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"compressors={item!r} cannot be used. Pass one of {', '.join(map(repr, _BY_NAME))}, "
            f"or a zarr or numcodecs codec among {', '.join(_LOSSLESS)} with valid settings."
        ) from error


def _numcodecs_form(item: Any) -> Json:
    if isinstance(item, Codec):
        return dict(item.get_config())
    described = item if isinstance(item, Mapping) else item.to_dict()
    if "id" in described:
        return dict(described)
    config = {"id": described["name"].removeprefix("numcodecs.")}
    config |= described.get("configuration", {})
    if config.get("shuffle") in _SHUFFLES:
        config["shuffle"] = _SHUFFLES.index(config["shuffle"])
    return config


def _checked(config: Json) -> Json:
    """Return the configuration with its defaults spelled out, once it has been seen to work."""
    if config["id"] not in _LOSSLESS or config.get("location") == "start":
        raise ValueError(config["id"])
    codec = numcodecs.get_codec(config)
    codec.encode(bytes(256))
    return {key: value for key, value in codec.get_config().items() if key != "typesize"}
