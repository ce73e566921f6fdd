import pickle

from dask_sampling.errors import Argument, Message, StorageError, message_of


def test_an_error_from_a_worker_still_knows_its_arguments():
    advice = Message("Pass ", Argument("overwrite", "True"), ".")
    error = pickle.loads(pickle.dumps(StorageError(Message("'overwrite=True' exists. ", advice))))
    assert str(error) == "'overwrite=True' exists. Pass overwrite=True."
    spelled = message_of(error).spelled(lambda argument: f"--{argument.name}")
    assert spelled == "'overwrite=True' exists. Pass --overwrite."
