"""The loops of ``_loops.c``, or ``None`` where the package was built without a compiler."""

from types import ModuleType

loops: ModuleType | None
try:
    from dask_sampling.choose import _loops as loops
except ImportError:
    loops = None
