"""``BalancedBatches`` under the real Lightning and Accelerate."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from dask_sampling import iter_batches

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

from torch.utils.data import DataLoader  # noqa: E402

from dask_sampling.torch import BalancedBatches  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux"),
]

ROWS = np.arange(600)
LABELS = ROWS % 40
LENGTH = 7


def walk(count, **options):
    return [
        x.tolist() for x, _ in iter_batches(ROWS, LABELS, 10, n_batches=count, rng=3, **options)
    ]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class StepCounter(Recorder):
    """Lightning loads no loader's state from a checkpoint that ends an epoch."""

    def train_dataloader(self):
        return self.make_loader(start_batch=self.global_step)


def fit(kind, workers, folder, *, module=Recorder, resume=None, saving=None):
    def make_loader(**options):
        dataset = BalancedBatches(ROWS, LABELS, 10, n_batches=LENGTH, rng=3, **options)
        return kind(dataset, batch_size=None, num_workers=workers)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, **saving or {}
    )
    model = module()
    model.make_loader = make_loader
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[saver], **quiet)
    trainer.fit(model, make_loader() if module is Recorder else None, ckpt_path=resume)
    return model.seen


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_of_a_plain_fit_goes_on_with_the_walk(workers, tmp_path):
    assert fit(DataLoader, workers, tmp_path) == walk(3 * LENGTH)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "module", "every_n_train_steps", "step"),
    [
        (StatefulDataLoader, Recorder, 5, 10),
        (StatefulDataLoader, Recorder, 7, 7),
        (StatefulDataLoader, StepCounter, 5, 10),
        (StatefulDataLoader, StepCounter, None, 7),
        (DataLoader, StepCounter, 5, 10),
        (DataLoader, StepCounter, None, 7),
    ],
)
def test_a_fit_resumes_from_a_checkpoint_with_the_batches_that_remain(
    workers, kind, module, every_n_train_steps, step, tmp_path
):
    run = partial(fit, kind, workers, module=module)
    every = run(tmp_path, saving={"every_n_train_steps": every_n_train_steps})
    assert every == walk(3 * LENGTH)
    assert run(tmp_path / "again", resume=tmp_path / f"step={step}.ckpt") == every[step:]


def test_two_ranks_under_accelerate_share_the_rows_or_are_refused(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "tests.batches.accelerated", tmp_path]
    subprocess.run(command, check=True, timeout=180, cwd=Path(__file__).parents[2])
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["trained"] == walk(2 * LENGTH, rank=rank, world_size=2)
        assert sorted(found["validated"]) == list(range(45))
        assert all("rank=accelerator.process_index" in each for each in found["without a rank"])
        assert "out of accelerator.prepare" in found["prepared"]
