"""One rank under torchrun. Ranks share GPUs if there are too few."""

import os

import torch
import torchvision
from report import report

torch.distributed.init_process_group("gloo")
device = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
torch.cuda.set_device(device)
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18().cuda(), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.empty(32, 3, 224, 224, device="cuda")).sum().backward()
    optimizer.step()
report()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
