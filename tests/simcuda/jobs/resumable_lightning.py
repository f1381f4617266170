"""An ordinary Lightning program. It trains until the test makes the file `enough`."""

import os
import time

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(8, 1)

    def on_train_start(self):
        where = f"rank {self.global_rank} of {self.trainer.world_size} on {self.device}"
        os.write(1, f"{where} starts at step {self.global_step}\n".encode())

    def on_save_checkpoint(self, checkpoint):
        print(f"saved at step {checkpoint['global_step']}")

    def training_step(self, batch, index):
        if self.global_step == 3:
            print("under way")
        time.sleep(0.05)
        self.trainer.should_stop = os.path.exists("enough")
        return self.model(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


devices = torch.cuda.device_count()
strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend="gloo") if devices > 1 else "auto"
trainer = lightning.Trainer(
    devices=devices, strategy=strategy, max_epochs=-1, enable_progress_bar=False, enable_checkpointing=False
)
trainer.fit(Line(), torch.utils.data.DataLoader([torch.zeros(8)] * 10))
