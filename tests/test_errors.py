import pickle
import warnings

from dask_sampling import balanced_indices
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
