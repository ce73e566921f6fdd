"""A PyTorch dataset of balanced batches. Importing this module imports PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cloudpickle  # type: ignore[import-untyped]
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.api.draw import unwrapped
from dask_sampling.batches.containers import BatchFormat
from dask_sampling.batches.schedule import OnePass, Ranks
from dask_sampling.batches.stream import Batches
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.design import Design
from dask_sampling.choose.priority import Seed, resolve_seed
from dask_sampling.choose.selection import natural_dtype
from dask_sampling.choose.turns import FARTHEST
from dask_sampling.errors import ArgumentError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch", purpose="dask_sampling.torch")

from dask_sampling.batches.passes import Pass, Passes, Place  # It needs PyTorch.

__all__ = ["BalancedBatches"]

_OTHER_ROWS = "other labels, eligible rows, weights or shares"


class BalancedBatches(torch.utils.data.IterableDataset[tuple[Any, Any]]):
    """Balanced batches for ``DataLoader(dataset, batch_size=None)``.

    Epoch ``e`` is the batches from ``e × len`` to ``(e + 1) × len`` of the endless walk that
    `iter_batches` gives, for any number of loader workers. Each pass is followed by the next
    epoch. Of a `Selection`, every epoch is the same one pass.

    Parameters
    ----------
    darr, labels, batch_size, strategy, clusters, exclude, where, format, rng, axis
        As for `iter_batches`.
    p, per_cluster, classes
        As for `iter_batches` too.
    n_batches
        The batches of each rank in an epoch. By default the eligible rows ÷ (``batch_size`` ×
        ranks), rounded up.
    rank, world_size
        By default those of ``torch.distributed``. Under Accelerate they must be given.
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
        p: Any = None,
        per_cluster: int | None = None,
        classes: Any = None,
        format: BatchFormat = "torch",
        rank: int | None = None,
        world_size: int | None = None,
        axis: int | tuple[int, ...] = 0,
        start_batch: int = 0,
    ) -> None:
        self._n_batches = None if n_batches is None else _count(n_batches, "n_batches")
        start_batch = _count(start_batch, "start_batch")
        design = Design.of(
            strategy=strategy,
            clusters=clusters,
            exclude=exclude,
            where=where,
            p=p,
            per_cluster=per_cluster,
            rng=rng,
            default_strategy="equal",
        )
        self._batches = Batches.checked(
            darr, unwrapped(labels), design, batch_size, axis, format, classes
        )
        self._is_one_pass = isinstance(self._batches.schedule, OnePass)
        self._is_seeded = rng is not None or self._is_one_pass
        self._rank, self._world_size, self._found = rank, world_size, _Processes()
        self._batches.run(range(0), self._ranks())  # Ranks that cannot share the rows fail now.
        self._passes = Passes(self._batches.schedule.seed, start_batch)

    @property
    def classes(self) -> NDArray[Any]:
        """The label that each code stands for: those given, or all that the draw saw, sorted."""
        return natural_dtype(self._batches.classes())

    def __len__(self) -> int:
        whole = self._batches.count(self._ranks())
        if self._n_batches is None:
            return whole
        return min(self._n_batches, whole) if self._is_one_pass else self._n_batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, in loader workers too, even persistent ones."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        # A prepared loader calls this as it starts, and gives no other sign that it will shard.
        if caller.startswith("accelerate.") and self._ranks().world_size > 1:
            raise ArgumentError(
                "Accelerate would shard these batches a second time, and drop rows. Leave their "
                "loader out of accelerator.prepare."
            )
        self._passes.set_epoch(_count(epoch, "epoch"))

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the epoch, the batches given of it, and what they were batches of.

        With loader workers, call that of torchdata's ``StatefulDataLoader``, which asks each.
        """
        epoch, given = self._passes.place(len(self))
        return {"seed": self._passes.seed, "epoch": epoch, "batches": given, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from where ``state`` was taken."""
        if not isinstance(state, Mapping) or not {"seed", "epoch", "batches"} <= set(state):
            raise ArgumentError("state needs a seed, an epoch and batches, as state_dict gives.")
        seed = resolve_seed(state["seed"])
        epoch, given = _count(state["epoch"], "epoch"), _count(state["batches"], "batches")
        if self._is_one_pass and seed != self._passes.seed:
            raise ArgumentError(
                f"The state is of another Selection. Draw that one again, with rng={seed}."
            )
        for name, ours in self._settings().items():
            if (theirs := state.get(name, ours)) != ours:
                difference = f"{name}={theirs}, not {ours}" if name != "rows" else _OTHER_ROWS
                raise ArgumentError(
                    f"The state was saved with {difference}, so it cannot resume exactly. Restore "
                    "that, or begin an epoch afresh with set_epoch."
                )
        self._passes.resume(seed, Place(epoch, given), len(self))

    def _settings(self) -> dict[str, Any]:
        """Return what a state must agree in. Any rank may load another's."""
        return {
            "batch_size": self._batches.size,
            "world_size": self._ranks().world_size,
            "rows": self._fingerprint,
            "n_batches": len(self),
        }

    @cached_property
    def _fingerprint(self) -> str:
        return self._batches.schedule.fingerprint()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._batches_of(self._passes.begin(len(self)), self._ranks())

    def _batches_of(self, settle: Callable[[], Pass], ranks: Ranks) -> Iterator[tuple[Any, Any]]:
        epoch, numbers, record = settle()
        first = 0 if self._is_one_pass else epoch * len(self)
        numbers = range(first + numbers.start, first + numbers.stop, numbers.step)
        schedule = replace(self._batches.schedule, seed=self._passes.seed)
        with closing(replace(self._batches, schedule=schedule).run(numbers, ranks)) as batches:
            for batch, _ in zip(batches, record, strict=True):
                yield batch

    def _ranks(self) -> Ranks:
        found = _Processes.here() or self._found
        if found.are_accelerated and None in (self._rank, self._world_size):
            raise ArgumentError(
                "Accelerate runs several processes, and would shard a prepared loader a second "
                "time. Pass rank=accelerator.process_index and "
                "world_size=accelerator.num_processes, and leave the loader out of "
                "accelerator.prepare."
            )
        return Ranks.checked(
            found.rank if self._rank is None else self._rank,
            found.world_size if self._world_size is None else self._world_size,
            is_seeded=self._is_seeded,
        )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, and a dask array may hold a lambda.
        found = _Processes.here() or self._found
        return {**vars(self), "_found": found, "_batches": cloudpickle.dumps(self._batches)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=cloudpickle.loads(state["_batches"]))


@dataclass(frozen=True)
class _Processes:
    """This process's place among those that train together."""

    rank: int = 0
    world_size: int = 1
    are_accelerated: bool = False

    @classmethod
    def here(cls) -> _Processes | None:
        accelerate = sys.modules.get("accelerate.state")
        if accelerate and accelerate.is_initialized():
            state = accelerate.PartialState()
            if state.num_processes > 1:
                return cls(state.process_index, state.num_processes, are_accelerated=True)
        group = torch.distributed
        is_joined = group.is_available() and group.is_initialized()
        return cls(group.get_rank(), group.get_world_size()) if is_joined else None


def _count(value: int, argument: str) -> int:
    count = whole_number(value, argument)
    if count > FARTHEST:
        raise ArgumentError(f"{argument} must be at most {FARTHEST:,}, not {count:,}.")
    return count
