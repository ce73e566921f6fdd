"""A PyTorch dataset of balanced batches. Importing this module imports PyTorch."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

from dask_sampling.batches.containers import Format
from dask_sampling.batches.iterate import Batches, Choice
from dask_sampling.batches.schedule import OnePass, Ranks
from dask_sampling.choose.allocation import Strategy, whole_number
from dask_sampling.choose.draw import natural_dtype
from dask_sampling.choose.priority import Seed, resolve_seed
from dask_sampling.choose.walk import FARTHEST
from dask_sampling.errors import ArgumentError, import_extra, warn

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch", purpose="dask_sampling.torch")

__all__ = ["BalancedBatches"]

_MOST_WORKERS = 1024
# What a dataset and its copies in loader workers must agree on.
_SHARED = np.dtype(
    [
        ("seed", "u8"),
        ("epoch", "i8"),
        # The epoch of the latest pass, and whether workers gave it.
        ("begun", "i8"),
        ("in_workers", "i8"),
        # Where each worker's next pass begins, if it resumes one; else -1.
        ("resume", "i8", _MOST_WORKERS),
    ]
)


class BalancedBatches(torch.utils.data.IterableDataset[tuple[Any, Any]]):
    """Balanced batches for ``DataLoader(dataset, batch_size=None)``.

    Epoch ``e`` is the batches from ``e × len`` to ``(e + 1) × len`` of the endless walk that
    `iter_batches` gives, for any number of loader workers. Of a `Selection`, every epoch is the
    same one pass.

    Parameters
    ----------
    darr, labels, batch_size, strategy, clusters, exclude, where, format, rng, axis
        As for `iter_batches`.
    n_batches
        The batches of each rank in an epoch. By default the eligible rows ÷ (``batch_size`` ×
        ranks), rounded up. To give all ranks as many, a batch of a `Selection` may be repeated.
    rank, world_size
        By default those of ``torch.distributed``.
    start_batch
        How many batches to pass over, counted through the epochs from the start of epoch 0.

    Examples
    --------
    >>> import numpy as np
    >>> from torch.utils.data import DataLoader
    >>> features, labels = np.zeros((1000, 2), "f4"), np.repeat(["cat", "lynx"], [990, 10])
    >>> dataset = BalancedBatches(features, labels, 4, rng=0)
    >>> len(dataset), dataset.classes.tolist()
    (250, ['cat', 'lynx'])
    >>> rows, codes = next(iter(DataLoader(dataset, batch_size=None)))
    >>> rows.shape, codes
    (torch.Size([4, 2]), tensor([0, 1, 0, 1]))
    """

    def __init__(
        self,
        darr: Any,
        labels: Any,
        batch_size: int,
        *,
        n_batches: int | None = None,
        rng: Seed = None,
        strategy: Strategy = "equal",
        clusters: Any = None,
        exclude: Any = None,
        where: Any = None,
        format: Format = "torch",
        rank: int | None = None,
        world_size: int | None = None,
        axis: int | tuple[int, ...] = 0,
        start_batch: int = 0,
    ) -> None:
        self._n_batches = None if n_batches is None else _count(n_batches, "n_batches")
        self._start_batch = _count(start_batch, "start_batch")
        choice = Choice(labels, strategy, clusters, exclude, where, rng)
        self._batches = Batches.checked(darr, choice, batch_size, axis, format)
        self._is_one_pass = isinstance(self._batches.schedule, OnePass)
        self._is_seeded = rng is not None or self._is_one_pass
        self._rank, self._world_size, self._found_ranks = rank, world_size, (0, 1)
        self._ranks()
        memory: Any = torch.full([_SHARED.itemsize // 8], -1, dtype=torch.int64)
        self._memory, self._owner = memory.share_memory_(), os.getpid()
        self._shared["seed"], self._shared["epoch"] = self._batches.schedule.seed, 0
        # The epoch, and the number within it of the batch that this process gives next.
        self._place = (0, 0)

    @property
    def classes(self) -> NDArray[Any]:
        """The label that each code stands for: all that the draw saw, sorted."""
        return natural_dtype(self._batches.classes())

    def __len__(self) -> int:
        whole = -(-self._batches.count // self._ranks().world_size)
        if self._n_batches is None:
            return whole
        return min(self._n_batches, whole) if self._is_one_pass else self._n_batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, in loader workers too, even persistent ones."""
        epoch, shared = _count(epoch, "epoch"), self._shared
        if epoch != shared["epoch"]:
            shared["epoch"], shared["in_workers"], shared["resume"] = epoch, False, -1
            self._place = (epoch, 0)

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and the batches given of it.

        With loader workers, call that of torchdata's ``StatefulDataLoader``, which asks each.
        """
        shared, (epoch, given) = self._shared, self._place
        if torch.utils.data.get_worker_info() is None and shared["in_workers"] > 0:
            epoch, given = int(shared["epoch"]), 0
            warn(
                "Loader workers gave this epoch's batches, so this state is that of its start. Use "
                "the state_dict of torchdata's StatefulDataLoader, or resume with start_batch."
            )
        return {"seed": int(shared["seed"]), "epoch": epoch, "batches": given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from where ``state`` was taken."""
        if not isinstance(state, Mapping) or not {"seed", "epoch", "batches"} <= set(state):
            raise ArgumentError("state needs a seed, an epoch and batches, as state_dict gives.")
        seed, shared, worker = resolve_seed(state["seed"]), self._shared, _worker()
        epoch, given = _count(state["epoch"], "epoch"), _count(state["batches"], "batches")
        if self._is_one_pass and seed != shared["seed"]:
            raise ArgumentError(
                f"The state is of another Selection. Draw that one again, with rng={seed}."
            )
        shared["seed"], shared["begun"] = seed, epoch
        # StatefulDataLoader loads a state only as a pass begins, and so after set_epoch. It goes on
        # with the worker whose turn it was, so each counts on into the new epoch.
        if shared["epoch"] == epoch + 1 and given >= len(self):
            epoch, given = epoch + 1, (given - len(self)) % worker.step
        else:
            if shared["epoch"] == epoch + 1:
                warn(f"The state is of epoch {epoch}, unfinished, so the next pass is its rest.")
            shared["epoch"] = epoch
        self._place = (epoch, given)
        if torch.utils.data.get_worker_info() is None:
            shared["in_workers"], shared["resume"] = False, given + np.arange(_MOST_WORKERS)
        else:
            shared["resume"][worker.start] = given

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        shared, worker, length = self._shared, _worker(), len(self)
        epoch, resumed = int(shared["epoch"]), int(shared["resume"][worker.start])
        shared["resume"][worker.start] = shared["resume"][worker.step :] = -1
        shared["in_workers"] = torch.utils.data.get_worker_info() is not None
        skipped = max(self._start_batch - epoch * length, 0)
        given = resumed if resumed >= skipped else skipped + worker.start
        self._place = (epoch, given)
        first = 0 if self._is_one_pass else epoch * length
        schedule = replace(self._batches.schedule, seed=int(shared["seed"]))
        numbers = range(first + given, first + length, worker.step)
        batches = replace(self._batches, schedule=schedule).run(numbers, self._ranks())
        return self._counted(batches, epoch, given, is_new=resumed < 0 and not worker.start)

    def _counted(
        self, batches: Generator[Any, None, None], epoch: int, given: int, *, is_new: bool
    ) -> Iterator[tuple[Any, Any]]:
        if is_new and not self._is_one_pass:
            if self._shared["begun"] == epoch:
                warn(f"Epoch {epoch} is given again. Call set_epoch before each pass.")
            self._shared["begun"] = epoch
        with closing(batches):
            for batch in batches:
                given += _worker().step
                self._place = (epoch, given)
                yield batch

    @property
    def _shared(self) -> NDArray[Any]:
        # A dataset that is handed to another rank must part from the one that it is a copy of.
        if self._owner != os.getpid() and torch.utils.data.get_worker_info() is None:
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()
        return np.asarray(self._memory.numpy().view(_SHARED).reshape(()))

    def _ranks(self) -> Ranks:
        rank, world_size = _distributed_ranks() or self._found_ranks
        return Ranks.checked(
            rank if self._rank is None else self._rank,
            world_size if self._world_size is None else self._world_size,
            is_seeded=self._is_seeded,
        )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, and a dask array may hold a lambda.
        found = _distributed_ranks() or self._found_ranks
        return {**vars(self), "_found_ranks": found, "_batches": cloudpickle.dumps(self._batches)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=cloudpickle.loads(state["_batches"]))
        self._memory.share_memory_()


def _distributed_ranks() -> tuple[int, int] | None:
    group = torch.distributed
    is_joined = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if is_joined else None


def _worker() -> slice:
    """Return the part of a pass that this process gives. A loader asks its workers in turn."""
    info = torch.utils.data.get_worker_info()
    if info is not None and info.num_workers > _MOST_WORKERS:
        raise ArgumentError(f"A loader may have at most {_MOST_WORKERS} workers. Use fewer.")
    return slice(0, None, 1) if info is None else slice(info.id, None, info.num_workers)


def _count(value: int, argument: str) -> int:
    count = whole_number(value, argument)
    if count > FARTHEST:
        raise ArgumentError(f"{argument} must be at most {FARTHEST:,}, not {count:,}.")
    return count
