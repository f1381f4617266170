"""One rank under torchrun. It steps inside a graph's capture until "captured" exists, then trains until "done" does."""

import os
import time

import torch
import torchvision

torch.distributed.init_process_group("gloo")
torch.cuda.set_device(device := int(os.environ["LOCAL_RANK"]))
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18().cuda(), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step():
    optimizer.zero_grad()
    model(torch.empty(64, 3, 224, 224, device="cuda")).sum().backward()
    optimizer.step()


def repeat_until(file, action):
    """The ranks stop in the same round, since they can pause together only if they have made as many steps."""
    seen = torch.zeros(1)
    while not seen:
        action()
        time.sleep(0.02)
        seen += os.path.exists(file)
        torch.distributed.all_reduce(seen)


step()
graph = torch.cuda.CUDAGraph()
with torch.cuda.stream(torch.cuda.Stream()):
    graph.capture_begin()
    print("capturing", flush=True)
    repeat_until("captured", optimizer.step)
    graph.capture_end()
repeat_until("done", step)
torch.distributed.destroy_process_group()
