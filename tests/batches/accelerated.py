"""Two ranks under Accelerate, which each write what they saw. Its argument is a folder."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from dask_sampling import SamplingError, balanced_indices
from dask_sampling.torch import BalancedBatches

ROWS = np.arange(600)
LABELS = ROWS % 40
HELD_OUT = balanced_indices(LABELS, where=ROWS < 45, rng=0)


def refusal(act):
    with pytest.raises(SamplingError) as caught:
        act()
    return str(caught.value)


def run(rank, folder, made_early):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    accelerator = Accelerator(cpu=True)
    ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    training = BalancedBatches(ROWS, LABELS, 10, n_batches=7, rng=3, **ranks)
    loader = DataLoader(training, batch_size=None, num_workers=2, multiprocessing_context="fork")
    validation = DataLoader(BalancedBatches(ROWS, HELD_OUT, 10, **ranks), batch_size=None)
    found = {
        "trained": [rows.tolist() for _ in range(2) for rows, _ in loader],
        "validated": [
            row
            for rows, _ in validation
            for row in accelerator.gather_for_metrics(rows.tolist(), use_gather_object=True)
        ],
        "without a rank": [
            refusal(lambda: BalancedBatches(ROWS, HELD_OUT, 10)),
            refusal(lambda: list(DataLoader(made_early, batch_size=None))),
        ],
        "prepared": refusal(lambda: list(accelerator.prepare(validation))),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    given = Path(sys.argv[1]), BalancedBatches(ROWS, HELD_OUT, 10)
    torch.multiprocessing.start_processes(run, given, 2, start_method="fork")
