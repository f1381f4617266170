"""Trains on two ranks with Lightning's default logger. Each rank leaves a file in what it takes for the log folder."""

import sys
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        Path(self.logger.log_dir, f"{sys.argv[1]}-rank-{self.global_rank}").touch()
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(2, 1)))
