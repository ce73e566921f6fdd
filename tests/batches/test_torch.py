import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dask_sampling import SamplingError, Strata, balanced_indices, iter_batches, open_array

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

from torch.utils.data import DataLoader  # noqa: E402

from dask_sampling.torch import BalancedBatches  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
forks = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")

ROWS = np.arange(600)
LABELS = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c"], [500, 88, 12]))
CODES = np.unique(LABELS, return_inverse=True)[1]
LENGTH = 7
FORKED = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
LOADERS = [
    pytest.param({}, id="no workers"),
    pytest.param(FORKED, id="forked", marks=forks),
    pytest.param({**FORKED, "persistent_workers": True}, id="persistent", marks=forks),
]


@pytest.fixture
def darr(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=ROWS, chunks=(50,), compression="gzip")
    darr = open_array(tmp_path / "x.h5", chunks=100)
    darr.sum().compute()  # A forked worker inherits the pool that this starts.
    return darr


def walk(epoch, rng=3, **options):
    numbers = {"start_batch": epoch * LENGTH, "n_batches": (epoch + 1) * LENGTH}
    return [x.tolist() for x, _ in iter_batches(ROWS, LABELS, 10, rng=rng, **numbers, **options)]


def dataset_of(darr=ROWS, rng=3, **options):
    return BalancedBatches(darr, LABELS, 10, n_batches=LENGTH, rng=rng, **options)


def given(batches):
    found = []
    for rows, codes in batches:
        assert codes.dtype == torch.int64
        assert codes.tolist() == CODES[rows.numpy()].tolist()
        found.append(rows.tolist())
    return found


@pytest.mark.parametrize(
    "options", [*LOADERS, pytest.param(FORKED | {"num_workers": 9}, marks=forks)]
)
def test_epochs_continue_one_walk_for_any_workers(darr, options):
    dataset = dataset_of(darr)
    loader = DataLoader(dataset, batch_size=None, **options)
    assert len(loader) == LENGTH
    for epoch in (0, 1, 10**6):
        dataset.set_epoch(epoch)
        assert given(loader) == walk(epoch)


def test_spawned_workers_follow_set_epoch_and_take_any_dask_array(darr):
    dataset = dataset_of(darr.map_blocks(lambda block: block))
    options = FORKED | {"multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(dataset, batch_size=None, **options)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert given(loader) == walk(epoch)


@pytest.mark.parametrize("reseeds", [False, True])
@pytest.mark.parametrize("options", LOADERS)
def test_a_pass_that_has_given_a_batch_is_followed_by_the_next_epoch(options, reseeds):
    dataset = dataset_of()
    loader = DataLoader(dataset, batch_size=None, **options)

    def one_pass(stop=None):
        if reseeds:  # Every pass's workers then get the same seeds.
            torch.manual_seed(0)
        return given(itertools.islice(loader, stop))

    assert [one_pass(), one_pass(1), one_pass()] == [walk(0), walk(1)[:1], walk(2)]
    dataset.set_epoch(2)
    assert [one_pass(), one_pass()] == [walk(2), walk(3)]


@forks
def test_epochs_go_on_when_the_number_of_workers_changes():
    dataset = dataset_of()
    for epoch, workers in enumerate([3, 0, 2, 3, 1]):
        torch.manual_seed(0)
        options = FORKED | {"num_workers": workers} if workers else {}
        assert given(DataLoader(dataset, batch_size=None, **options)) == walk(epoch)


def test_a_pass_that_gave_nothing_does_not_count_and_set_epoch_may_follow_iter():
    dataset = dataset_of()
    iter(dataset)
    assert given(dataset) == walk(0)
    running = iter(DataLoader(dataset, batch_size=None))
    dataset.set_epoch(5)
    assert given(running) == walk(5)


def test_the_length_is_the_eligible_rows_over_all_ranks_batches():
    assert len(BalancedBatches(ROWS, LABELS, 7)) == 86
    assert len(BalancedBatches(ROWS, LABELS, 7, exclude="a", rank=1, world_size=4, rng=0)) == 4
    assert len(BalancedBatches(ROWS, LABELS, 7, clusters=["c"])) == 2


@pytest.mark.parametrize("options", LOADERS)
@pytest.mark.parametrize("stop", [3, LENGTH - 1, LENGTH, None])
@pytest.mark.parametrize("sets_epoch", [True, False])
def test_a_run_that_is_stopped_and_resumed_gives_the_same_batches(
    darr, options, stop, sets_epoch, tmp_path
):
    def started():
        dataset = dataset_of(darr, rng=None)
        return dataset, StatefulDataLoader(dataset, batch_size=None, **options)

    dataset, loader = started()
    seed = dataset.state_dict()["seed"]
    dataset.set_epoch(1)
    found = given(itertools.islice(loader, stop))
    torch.save(loader.state_dict(), tmp_path / "state")

    dataset, loader = started()
    loader.load_state_dict(torch.load(tmp_path / "state"))
    is_over = stop is None or (stop == LENGTH and not sets_epoch)
    for epoch in range(1 + is_over, 4):
        if sets_epoch:
            dataset.set_epoch(epoch)
        found += given(loader)
    assert found == walk(1, seed) + walk(2, seed) + walk(3, seed)


@pytest.mark.parametrize("options", LOADERS)
def test_a_state_from_an_epochs_last_step_goes_on_with_the_next_epoch(options):
    loader = StatefulDataLoader(dataset_of(), batch_size=None, **options)
    given(itertools.islice(loader, LENGTH))
    dataset, state = dataset_of(), loader.state_dict()
    loader = StatefulDataLoader(dataset, batch_size=None, **options)
    loader.load_state_dict(state)
    for epoch in (1, 2):
        dataset.set_epoch(epoch)
        assert given(loader) == walk(epoch)


@forks
@pytest.mark.parametrize("stop", [1, 2])
def test_a_resumed_run_can_be_stopped_and_resumed_again(stop):
    state, found = {}, []
    for count in (LENGTH, stop, None):
        loader = StatefulDataLoader(dataset_of(), batch_size=None, **FORKED)
        loader.load_state_dict(state)
        found += given(itertools.islice(loader, count))
        state = loader.state_dict()
    assert found + given(loader) == walk(0) + walk(1) + walk(2)


@pytest.mark.parametrize("options", LOADERS)
def test_an_epoch_that_a_resumed_run_leaves_early_is_not_given_again(options):
    def started():
        dataset = BalancedBatches(ROWS, LABELS, 10, n_batches=20, rng=3)
        return StatefulDataLoader(dataset, batch_size=None, **options)

    saved, resumed = started(), started()
    given(itertools.islice(saved, 20))
    resumed.load_state_dict(saved.state_dict())
    for _ in range(2):
        assert given(itertools.islice(resumed, 10)) == given(itertools.islice(saved, 10))


def test_a_state_that_undoes_set_epoch_warns():
    dataset = dataset_of()
    dataset.set_epoch(1)
    with pytest.warns(UserWarning, match="goes on from there, not from 1"):
        dataset.load_state_dict({"seed": 3, "epoch": 0, "batches": 2})
    assert given(dataset) == walk(0)[2:]


@pytest.mark.parametrize("options", LOADERS)
def test_the_datasets_own_state_resumes_it_under_any_loader(options):
    dataset = dataset_of()
    dataset.set_epoch(2)
    given(itertools.islice(dataset, 3))
    assert dataset.state_dict().items() >= {"seed": 3, "epoch": 2, "batches": 3}.items()
    resumed = dataset_of(rng=None)
    resumed.load_state_dict(dataset.state_dict())
    assert resumed.state_dict() == dataset.state_dict()
    loader = DataLoader(resumed, batch_size=None, **options)
    assert given(loader) == walk(2)[3:]
    resumed.set_epoch(3)
    assert resumed.state_dict().items() >= {"seed": 3, "epoch": 3, "batches": 0}.items()
    assert given(loader) == walk(3)


@forks
def test_the_datasets_own_state_says_that_it_cannot_count_what_workers_gave():
    dataset = dataset_of()
    given(DataLoader(dataset, batch_size=None, **FORKED))
    with pytest.raises(SamplingError, match="StatefulDataLoader"):
        dataset.state_dict()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"batch_size": 5}, "batch_size=10, not 5"),
        ({"n_batches": 8}, "n_batches=7, not 8"),
        ({"rank": 0, "world_size": 2}, "world_size=1, not 2"),
        ({"strategy": "blend"}, "other labels, eligible rows, weights or shares"),
        ({"labels": LABELS[::-1]}, "other labels, eligible rows, weights or shares"),
    ],
)
def test_a_state_of_other_batches_is_refused(other, message):
    options = {"labels": LABELS, "batch_size": 10, "n_batches": LENGTH, "rng": 3}
    with pytest.raises(SamplingError, match=message):
        BalancedBatches(ROWS, **options | other).load_state_dict(dataset_of().state_dict())


def test_start_batch_counts_through_the_epochs():
    dataset, found = dataset_of(start_batch=LENGTH + 2), []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        found.append(given(dataset))
    assert found == [[], walk(1)[2:], walk(2)]
    dataset = dataset_of(start_batch=LENGTH + 2)
    assert [given(dataset), given(dataset)] == found[1:]


def test_a_copy_has_its_own_epoch():
    dataset = dataset_of()
    other = copy.deepcopy(dataset)
    other.set_epoch(1)
    assert (given(dataset), given(other)) == (walk(0), walk(1))


@pytest.mark.parametrize("options", LOADERS)
def test_a_selection_is_the_same_pass_each_time_and_all_ranks_get_as_many_batches(options):
    drawn = balanced_indices(LABELS, 65, rng=0)
    every = [drawn.indices[at : at + 10].tolist() for at in range(0, 65, 10)]
    every[-1:] = every[-1][:2], every[-1][2:]
    for rank, expected in enumerate([every[::2], every[1::2]]):
        dataset = BalancedBatches(ROWS, drawn, 10, rank=rank, world_size=2)
        loader = DataLoader(dataset, batch_size=None, **options)
        dataset.load_state_dict({"seed": 0, "epoch": 0, "batches": 1})
        assert [given(loader), given(loader)] == [expected[1:], expected]


@forks
def test_two_ranks_find_their_places_over_gloo(darr, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "tests.batches.two_ranks", tmp_path]
    np.save(tmp_path / "labels.npy", LABELS)
    subprocess.run(command, check=True, timeout=180, cwd=Path(__file__).parents[2])
    found = json.loads((tmp_path / "batches.json").read_text())
    assert found == [[walk(e, rank=rank, world_size=2) for e in range(2)] for rank in range(2)]


@pytest.mark.parametrize("wrap", [np.asarray, pd.Categorical, lambda x: da.from_array(x, 100)])
def test_codes_agree_whichever_classes_are_left_out(wrap):
    labels, without_a = wrap(LABELS), LABELS != "a"
    for chosen, options in [
        (labels, {"where": without_a}),
        (labels, {"exclude": "b"}),
        (labels, {"clusters": ["c"]}),
        (Strata(labels, where=without_a, exclude="b"), {}),
        (balanced_indices(labels, 30, where=without_a), {}),
        (balanced_indices(labels, 30, clusters=["c"]), {}),
    ]:
        dataset = BalancedBatches(ROWS, chosen, 10, n_batches=2, **options)
        assert dataset.classes.tolist() == ["a", "b", "c"]
        assert len(given(dataset)) == 2
        assert given(iter_batches(ROWS, chosen, 10, n_batches=2, format="torch", **options))


def test_labels_that_are_missing_or_unused_are_no_class():
    labels = pd.Categorical([5, None, 30, 7] * 150, categories=[30, 7, 6, 5])
    dataset = BalancedBatches(ROWS, labels, 4, where=ROWS % 4 > 1)
    assert dataset.classes.tolist() == [5, 7, 30]
    assert next(iter(dataset))[1].tolist() == [1, 2, 1, 2]


def test_numbers_become_tensors_and_other_values_lists():
    values = ROWS[:, None] * [1, 0, 2]
    data = {
        "row": ROWS,
        "swapped": values.astype(">f4"),
        "unsigned": values.astype(np.ulonglong),
        "sparse": da.from_array(values, chunks=(300, 3)).map_blocks(sparse.csr_matrix),
        "obs": pd.DataFrame({"odd": ROWS % 2 == 1, "half": ROWS / 2, "name": LABELS}),
    }
    rows, _ = next(iter(DataLoader(dataset_of(data), batch_size=None)))
    at = rows["row"].numpy()
    for name, dtype in [("swapped", "f4"), ("unsigned", "u8"), ("sparse", "i8")]:
        np.testing.assert_array_equal(rows[name].numpy(), values[at].astype(dtype), strict=True)
    assert torch.equal(rows["obs"]["half"], torch.from_numpy(at / 2))
    assert rows["obs"]["name"] == LABELS[at].tolist()


def test_a_mask_is_never_dropped():
    with pytest.raises(SamplingError, match="masked values"):
        given(dataset_of(np.ma.masked_less(ROWS, 500)))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: dataset_of(rng=None, rank=0, world_size=2), "needs a seed"),
        (lambda: dataset_of().set_epoch(-1), "epoch must be"),
        (lambda: dataset_of().set_epoch(10**30), "epoch must be at most"),
        (lambda: dataset_of().load_state_dict({"epoch": 1}), "state needs"),
        (
            lambda: BalancedBatches(ROWS, balanced_indices(LABELS, rng=1), 5).load_state_dict(
                dataset_of().state_dict()
            ),
            "another Selection",
        ),
    ],
)
def test_bad_arguments_are_refused(act, message):
    with pytest.raises(SamplingError, match=message):
        act()


def test_a_model_learns_a_rare_class_that_it_misses_without_balancing():
    labels = np.repeat([0, 1], [19_900, 100])
    features = (np.random.default_rng(0).normal(size=(20_000, 4)) + labels[:, None]).astype("f4")
    is_held_out = np.arange(20_000) % 2 == 0

    def recalls(strategy):
        weights, bias = (torch.zeros(size, requires_grad=True) for size in [(4, 2), 2])
        options = {"n_batches": 200, "strategy": strategy, "where": ~is_held_out, "rng": 0}
        for rows, codes in DataLoader(BalancedBatches(features, labels, 64, **options), None):
            torch.nn.functional.cross_entropy(rows @ weights + bias, codes).backward()
            for each in (weights, bias):
                each.data -= 0.2 * each.grad
                each.grad = None
        guesses = (torch.from_numpy(features) @ weights + bias).argmax(1).numpy()
        return [(guesses == label)[is_held_out & (labels == label)].mean() for label in (0, 1)]

    assert recalls("proportional")[1] < 0.1
    assert min(recalls("equal")) > 0.7
