"""Whether a model learns as well from our batches as from the same rows shuffled."""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np

from benchmarks.harness import OURS, Section, Settings
from dask_sampling import iter_batches

N_CLASSES, BATCH_SIZE, WIDTH = 512, 32, 32


def run(settings: Settings) -> list[Section]:
    if not find_spec("torch"):
        return []
    n_batches, seeds = settings.pick((4000, range(3)), quick=(20, range(1)))
    scores = np.array([accuracies(seed, n_batches) for seed in seeds])
    orders = [OURS, "the same rows, shuffled", "the same rows, classes in turn"]
    return [
        Section(
            "What a model learns from the batches",
            f"Test accuracy of a small network with BatchNorm after {n_batches:,} batches of "
            f"{BATCH_SIZE} from {N_CLASSES} classes, for {len(seeds)} seeds. Classes with "
            "neighbouring labels are alike, as in a sorted taxonomy. The last line shows what is "
            "lost when the same neighbours always share a batch.",
            ["batches", "mean", "range"],
            [
                [order, f"{own.mean():.1%}", f"{own.min():.1%} to {own.max():.1%}"]
                for order, own in zip(orders, scores.T, strict=True)
            ],
        )
    ]


def accuracies(seed: int, n_batches: int) -> list[float]:
    rng = np.random.default_rng(seed)
    families = np.repeat(rng.normal(size=(N_CLASSES // 32, WIDTH)), 32, axis=0)
    centres = families + 0.65 * rng.normal(size=(N_CLASSES, WIDTH))
    labels = np.arange(N_CLASSES * 200) % N_CLASSES
    training, test = (centres[labels] + rng.normal(size=(2, len(labels), WIDTH))).astype("f4")

    batches = iter_batches(
        np.arange(len(labels)), labels, BATCH_SIZE, n_batches=n_batches, rng=seed
    )
    ours = np.concatenate([rows for rows, _ in batches])
    in_turn = ours[np.lexsort((labels[ours], np.arange(len(ours)) // N_CLASSES))]
    return [
        trained_accuracy(training[rows], labels[rows], test, labels, seed)
        for rows in (ours, rng.permutation(ours), in_turn)
    ]


def trained_accuracy(
    rows: np.ndarray, classes: np.ndarray, test: np.ndarray, truth: np.ndarray, seed: int
) -> float:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(WIDTH, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, N_CLASSES)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = (torch.from_numpy(each).split(BATCH_SIZE) for each in (rows, classes))
    for inputs, targets in zip(*batches, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        return float((model.eval()(torch.from_numpy(test)).argmax(1).numpy() == truth).mean())
