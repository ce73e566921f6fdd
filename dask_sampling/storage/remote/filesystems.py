"""Makes the fsspec file system of a location."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import fsspec

from dask_sampling.errors import ArgumentError, import_extra
from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.failures import retried

_EXTRAS = {
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
}


def filesystem_of(location: Location) -> tuple[Any, str]:
    """Return a blocking file system that caches no listing, and the location's path in it.

    Its errors may hold secrets: call it through ``retried``.
    """
    options = options_of(location)
    filesystem, path = retried(
        location, lambda: fsspec.url_to_fs(location.url, **options), verb="opened"
    )
    return filesystem, path


def options_of(location: Location) -> dict[str, Any]:
    """Return the options for a location's file system, once it is known to be installed."""
    for protocol in location.protocols:
        if protocol in _EXTRAS:
            module, extra = _EXTRAS[protocol]
            import_extra(module, extra=extra, purpose=f"Opening {location.name()}")
        elif protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
            raise ArgumentError(
                f"{location.name()} has the protocol {protocol!r}, which fsspec does not know. "
                "Check its spelling, or install the package that provides it."
            )
    options = dict(location.options)
    # fsspec lets options be grouped under their protocol's name.
    own = options.get(location.protocols[0])
    if len(location.protocols) == 1 and isinstance(own, Mapping):
        del options[location.protocols[0]]
        options.update(own)
    # zarr's stores ask for an asynchronous file system, which would belong to zarr's event loop.
    options.pop("asynchronous", None)
    options.pop("loop", None)
    return {**options, "use_listings_cache": False}
