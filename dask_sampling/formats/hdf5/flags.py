"""Booleans as PyTables 3.12 writes them: bytes that are declared bitfields of one bit.

h5py has no conversion for that type, so they are read as they are stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from dask_sampling.plan.request import Box, box_shape


def are_flags(stored: h5py.h5d.DatasetID | h5py.h5a.AttrID) -> bool:
    kind = stored.get_type()
    return isinstance(kind, h5py.h5t.TypeBitfieldID) and kind.get_size() == 1


def read_flags(dataset: h5py.Dataset, box: Box) -> np.ndarray:
    space, values = dataset.id.get_space(), np.zeros(box_shape(box), np.uint8)
    space.select_hyperslab(tuple(part.start for part in box), values.shape)
    dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, dataset.id.get_type())
    return values


class Hdf5Attributes(Mapping[str, Any]):
    """h5py's attributes, flags included."""

    def __init__(self, attrs: h5py.AttributeManager) -> None:
        self._attrs = attrs

    def __getitem__(self, name: str) -> Any:
        try:
            return self._attrs[name]
        except OSError:
            if not are_flags(stored := self._attrs.get_id(name)):
                raise
        stored.read(values := np.zeros(stored.shape, np.uint8), stored.get_type())
        return values[()]

    def __contains__(self, name: object) -> bool:
        return name in self._attrs

    def __iter__(self) -> Iterator[str]:
        yield from self._attrs

    def __len__(self) -> int:
        return len(self._attrs)
