import pickle
import warnings

import h5py
import pytest

from dask_sampling import SamplingError, balanced_indices, hdf5_to_zarr, open_array, read_labels
from dask_sampling.errors import Argument, Message, StorageError, message_of


def test_an_error_from_a_worker_still_knows_its_arguments():
    advice = Message("Pass ", Argument("overwrite", "True"), ".")
    error = pickle.loads(pickle.dumps(StorageError(Message("'overwrite=True' exists. ", advice))))
    assert str(error) == "'overwrite=True' exists. Pass overwrite=True."
    spelled = message_of(error).spelled(lambda argument: f"--{argument.name}")
    assert spelled == "'overwrite=True' exists. Pass --overwrite."


def test_a_warning_points_at_the_caller_once_and_leaves_its_globals_alone():
    caller = {"draw": balanced_indices, "__builtins__": {}}
    script = compile("\nfor _ in 1, 2: draw([0, 1, 2] * 9, 2)", "script.py", "exec")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        exec(script, caller)
    assert [(each.filename, each.lineno) for each in seen] == [("script.py", 2)]
    assert set(caller) == {"draw", "__builtins__", "_"}


def test_control_characters_in_names_are_spelled_out(tmp_path):
    name = "a\x1b[2J\nb"
    (tmp_path / f"{name}.csv").write_text("x,y\n1,2\n")
    for call in (
        lambda: open_array(tmp_path / name),
        lambda: read_labels(tmp_path / f"{name}.csv"),
    ):
        with pytest.raises(SamplingError, match=r"a\\x1b\[2J\\nb") as raised:
            call()
        assert str(raised.value).isprintable()
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset(name, (2,), h5py.ref_dtype)
    with pytest.warns(UserWarning, match=r"a\\x1b\[2J\\nb"):
        hdf5_to_zarr(tmp_path / "in.h5", tmp_path / "out.zarr", skip_unsupported=True)
