"""Balanced batches for training loops."""

from dask_sampling.batches.iterate import iter_batches

__all__ = ["iter_batches"]
