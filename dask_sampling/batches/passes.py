"""Which epoch each pass over a PyTorch dataset gives, and where in it the pass begins.

Loader workers hold copies of the dataset, and a loader tells the original nothing. So they agree
through shared memory. There is no lock: the main process writes the *order* for the next pass, and
each worker writes only its own *slot*.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from dask_sampling.errors import ArgumentError, warn

# The shared memory stays under 32 KiB. PyTorch copies more with OpenMP, which hangs in a fork.
_MOST_WORKERS = 512
# A worker cannot learn its loader's prefetch_factor, which is 2 by default.
_FETCHED_AHEAD = 4

_Name = tuple[int, int, int]
_SLOT = np.dtype(
    [
        # These three name a pass: the loader's seed, its workers, and its earlier passes with both.
        ("loader", "u8"),
        ("workers", "i2"),
        ("visit", "i8"),
        # The order that the pass followed, and where it began.
        ("version", "i8"),
        ("epoch", "i8"),
        ("given", "i8"),
        # The epoch of the next pass, or -1 while that order still stands.
        ("next_epoch", "i8"),
        ("has_ended", "?"),
    ]
)
_SHARED = np.dtype(
    [
        ("seed", "u8"),
        ("version", "i8"),
        ("epoch", "i8"),
        ("given", "i8"),
        ("is_chosen", "i8"),  # by set_epoch
        ("slots", _SLOT, _MOST_WORKERS),
    ]
)


class Place(NamedTuple):
    """An epoch, and the number within it of the batch that comes next."""

    epoch: int
    given: int = 0


class Pass(NamedTuple):
    """The batches of an epoch that one process gives. Each step of ``record`` counts one."""

    epoch: int
    numbers: range
    record: Generator[None, None, None]


class Passes:
    """The passes over one dataset. Its epochs are ``length`` batches long."""

    def __init__(self, seed: int, start_batch: int) -> None:
        memory: Any = torch.zeros(_SHARED.itemsize, dtype=torch.uint8)
        self._memory, self._owner = memory.share_memory_(), os.getpid()
        self._start_batch, self._shared["seed"] = start_batch, seed
        #: Where this process is in its latest pass, once that is settled.
        self._place: Place | None = None
        #: The state that a worker has loaded for its coming pass.
        self._loaded: Place | None = None
        self._order(Place(0))

    @property
    def seed(self) -> int:
        return int(self._shared["seed"])

    def set_epoch(self, epoch: int) -> None:
        ordered = self._ordered()
        self._order(ordered if ordered.epoch == epoch else Place(epoch), is_chosen=True)

    def resume(self, seed: int, place: Place, length: int) -> None:
        """Make the next pass go on from ``place``."""
        self._shared["seed"], chosen = seed, self._chosen()
        if get_worker_info() is not None:
            self._loaded = place
        # StatefulDataLoader loads a state only as a pass begins, and so after set_epoch.
        elif chosen != place.epoch + 1 or place.given < length:
            _warn_if_overruled(chosen, place.epoch)
            self._order(place, is_chosen=chosen == place.epoch)

    def place(self, length: int) -> Place:
        """Return where a pass would begin if it were resumed from now."""
        if get_worker_info() is None and len(self._followers()):
            raise ArgumentError(
                "Loader workers gave this epoch's batches, and only they know how many. Save the "
                "state_dict of torchdata's StatefulDataLoader, or resume with start_batch."
            )
        return self._place or self._upcoming(length)

    def begin(self, length: int) -> Callable[[], Pass]:
        """Note that a pass begins. Call the result when its first batch is asked for."""
        if (worker := get_worker_info()) is not None:
            return self._begin_in_worker(worker, length)
        self._order(self._ordered(), is_chosen=self._chosen() is not None)
        return partial(self._settle_alone, length)

    def _settle_alone(self, length: int) -> Pass:
        place = self._upcoming(length)
        self._order(Place(place.epoch + 1))
        return self._pass(place, length, 1)

    def _begin_in_worker(self, worker: Any, length: int) -> Callable[[], Pass]:
        if worker.num_workers > _MOST_WORKERS:
            raise ArgumentError(f"A loader may have at most {_MOST_WORKERS} workers. Use fewer.")
        slots, loader = self._shared["slots"], (worker.seed - worker.id) % 2**64
        own = slots[worker.id]
        is_again = (own["loader"], own["workers"]) == (loader, worker.num_workers)
        name = (loader, worker.num_workers, (int(own["visit"]) + 1) * int(is_again))
        # The order is read first: a peer that has moved it on has also filled its slot.
        version = int(self._shared["version"])
        next_epoch, start = self._moved_on_to(), self._upcoming(length)
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            start, next_epoch = loaded, loaded.epoch + 1
        elif len(peers := self._slots_of(name)):
            version, epoch, given = peers[["version", "epoch", "given"]][0].item()
            start, next_epoch = Place(epoch, given), -1
        slots[worker.id] = (*name, version, *start, next_epoch, False)
        slots["workers"][worker.num_workers :] = 0
        place = self._place = loaded or Place(start.epoch, start.given + worker.id)
        if loaded is None:
            return partial(self._settle_in_worker, name, place, length)
        chosen = int(self._shared["epoch"]) if self._shared["is_chosen"] else None
        return partial(self._settle_resumed, name, place, length, chosen)

    def _settle_in_worker(self, name: _Name, place: Place, length: int) -> Pass:
        self._write(name, "next_epoch", place.epoch + 1)
        return self._pass(place, length, name[1])

    def _settle_resumed(self, name: _Name, place: Place, length: int, chosen: int | None) -> Pass:
        """Go on into the next epoch if the workers' states, together, are at the end of theirs."""
        peers, step = self._slots_of(name), name[1]
        epoch = int(peers["epoch"].max(initial=place.epoch))
        is_over = (peers["given"][peers["epoch"] == epoch] >= length).all() and chosen != epoch
        if not is_over:
            _warn_if_overruled(chosen, epoch)
        if epoch + is_over > place.epoch:
            # The loader goes on with the worker whose turn it was, so each counts on.
            place = Place(epoch + int(is_over), (place.given - length) % step)

        def count_as_given(n_given: int, has_ended: bool) -> None:
            # If the saved loop had ended, StatefulDataLoader fetches ahead from this pass and then
            # throws it away. So a pass that went on into a new epoch counts only once it is used.
            self._write(name, "has_ended", has_ended)
            is_used = n_given > _FETCHED_AHEAD and chosen is None
            if is_used or self._slots_of(name)["has_ended"].sum() == step:
                self._write(name, "next_epoch", place.epoch + 1)

        return self._pass(place, length, step, count_as_given)

    def _pass(
        self, place: Place, length: int, step: int, note: Callable[[int, bool], None] | None = None
    ) -> Pass:
        numbers, self._place = range(place.given, max(length, place.given), step), place

        def record() -> Generator[None, None, None]:
            for count, number in enumerate(numbers, 1):
                self._place = Place(place.epoch, number + step)
                if note:
                    note(count, False)
                yield
            if note:
                note(len(numbers), True)

        return Pass(place.epoch, numbers, record())

    def _order(self, place: Place, *, is_chosen: bool = False) -> None:
        shared, self._place = self._shared, None
        shared["epoch"], shared["given"], shared["is_chosen"] = *place, is_chosen
        shared["version"] += 1

    def _ordered(self) -> Place:
        """Return where the order, and any passes that workers gave since, put the next pass."""
        epoch, shared = self._moved_on_to(), self._shared
        return Place(epoch) if epoch >= 0 else Place(int(shared["epoch"]), int(shared["given"]))

    def _upcoming(self, length: int) -> Place:
        """Return where the next pass begins: past ``start_batch``, and past a finished epoch."""
        epoch, given = self._ordered()
        if length and self._chosen() is None:
            return max(
                Place(epoch + 1) if given >= length else Place(epoch, given),
                Place(*divmod(self._start_batch, length)),
            )
        return Place(epoch, max(given, self._start_batch - epoch * length))

    def _chosen(self) -> int | None:
        """Return the epoch that ``set_epoch`` chose, unless a pass has given it since."""
        is_pending = self._shared["is_chosen"] and self._moved_on_to() < 0
        return int(self._shared["epoch"]) if is_pending else None

    def _moved_on_to(self) -> int:
        return int(self._followers()["next_epoch"].max(initial=-1))

    def _followers(self) -> NDArray[Any]:
        slots = self._shared["slots"]
        return np.asarray(slots[slots["version"] == self._shared["version"]])

    def _slots_of(self, name: _Name) -> NDArray[Any]:
        slots, (loader, workers, visit) = self._shared["slots"], name
        is_peer = (slots["loader"] == loader) & (slots["workers"] == workers)
        return np.asarray(slots[is_peer & (slots["visit"] == visit)])

    def _write(self, name: _Name, field: str, value: int) -> None:
        """Write to this worker's slot, unless a later pass has taken it over."""
        worker: Any = get_worker_info()
        slots = self._shared["slots"]
        if slots[["loader", "workers", "visit"]][worker.id].item() == name:
            slots[field][worker.id] = value

    @property
    def _shared(self) -> NDArray[Any]:
        # A dataset that is handed to another rank must part from the one that it is a copy of.
        if self._owner != os.getpid() and get_worker_info() is None:
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()
        return np.asarray(self._memory.numpy().view(_SHARED).reshape(()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._memory.share_memory_()


def _warn_if_overruled(chosen: int | None, epoch: int) -> None:
    if chosen is not None and chosen > epoch:
        warn(f"The state is of epoch {epoch}, so the pass goes on from there, not from {chosen}.")
