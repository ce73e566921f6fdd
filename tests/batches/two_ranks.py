"""Two ranks over gloo, which write the batches of two epochs. Its argument is a folder."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from dask_sampling.torch import BalancedBatches


def train(rank, folder, dataset):
    torch.distributed.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    epochs, gathered = [], [None, None]
    for epoch in range(2):
        # Spawning is slow, so only the last pass does it. Such workers have no process group.
        start = "spawn" if rank and epoch else "fork"
        loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=start)
        dataset.set_epoch(epoch)
        epochs.append([rows.tolist() for rows, _ in loader])
    torch.distributed.all_gather_object(gathered, epochs)
    torch.distributed.destroy_process_group()
    if not rank:
        (folder / "batches.json").write_text(json.dumps(gathered))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # It is made before the ranks exist, as training frameworks do.
    dataset = BalancedBatches(
        folder / "x.h5", np.load(folder / "labels.npy"), 10, n_batches=7, rng=3
    )
    torch.multiprocessing.start_processes(train, (folder, dataset), 2, start_method="fork")
