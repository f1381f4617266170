"""The `model` module of the Trainer's recipe. Its steps are slow until the test makes the file `enough`."""

import os
import time

import torch


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs):
        print("a step of attempt", os.environ["GPUQ_ATTEMPT"])
        time.sleep(0 if os.path.exists("enough") else 1)
        return {"loss": self.layer(inputs).sum()}


model, dataset = Line(), [{"inputs": torch.zeros(8)}] * 400
