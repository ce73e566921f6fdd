"""A store that a conversion is writing, or has left unfinished."""

import dask
import h5py
import numpy as np
import pytest
from zarr.storage import LocalStore

from dask_sampling import SamplingError, hdf5_to_zarr, open_array, read_labels


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_opening_says_so_until_it_is_finished(zarr_format, http_server, tmp_path):
    source, target = tmp_path / "a.h5", tmp_path / "a.zarr"
    with h5py.File(source, "w") as file:
        file["group/x"] = np.arange(1000)
    with dask.config.set(scheduler=interrupt), pytest.raises(KeyboardInterrupt):
        hdf5_to_zarr(source, target, zarr_format=zarr_format)
    for named in [
        (target,),
        (target, "group/x"),
        (target / "group/x",),
        (LocalStore(target),),
        (http_server.url(target), "group/x"),
    ]:
        for function in (open_array, read_labels):
            with pytest.raises(SamplingError, match=r"a\.zarr is an unfinished conversion.*again"):
                function(*named)
    hdf5_to_zarr(source, target, zarr_format=zarr_format)
    assert open_array(target).compute().tolist() == list(range(1000))
