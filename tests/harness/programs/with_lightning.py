"""A round is an epoch here, and the result is the sum of the weights."""

import os
import sys
from pathlib import Path

import lightning
import rounds
import torch

folder = sys.argv[1]
saved = Path(folder, "last.ckpt")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.has_trained = torch.nn.Linear(4, 1), False

    def training_step(self, batch):
        self.has_trained = True
        return (self.layer(batch) - batch.sum(1, keepdim=True).sin()).square().mean()

    def on_train_epoch_start(self):
        if self.has_trained:
            self.trainer.strategy.barrier()
            rounds.await_a_fault(folder, self.global_rank, self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


lightning.seed_everything(0)
model, data = Model(), torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=int(os.environ["SLURM_NNODES"]),
    max_epochs=rounds.ROUNDS,
    callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, data, ckpt_path=saved if saved.exists() else None)
if trainer.is_global_zero:
    Path(folder, "result").write_text(repr(model.layer.weight.sum().item()))
