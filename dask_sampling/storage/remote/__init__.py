"""Objects behind a URL: concurrent range requests, retried, checked and free of secrets."""

from dask_sampling.storage.remote.failures import retried
from dask_sampling.storage.remote.filesystems import filesystem_of
from dask_sampling.storage.remote.opening import connect_remote

__all__ = ["connect_remote", "filesystem_of", "retried"]
