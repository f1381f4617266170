"""pausing.py DEVICE KIND...: trains each kind of loop, and prints a digest of the weights that it ends with.

With PAUSE_ME set, it has a thread order a pause whenever it is not in one, and end it as soon as it has stopped.
"""

import hashlib
import json
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch

device, rank = sys.argv[1], int(os.environ.get("RANK", 0))
COLLECTIVE_TIMEOUT_S = 8
pauses = 0


def everyone_stopped():
    reports = [path.read_text() for path in Path(os.environ["GPUQ_JOB_PEAKS"]).glob("*.pause")]
    return sum('"stopped": true' in report for report in reports) == int(os.environ.get("WORLD_SIZE", 1))


def keep_pausing():
    global pauses
    order = Path(os.environ["GPUQ_JOB_PAUSE"])
    while True:
        order.write_text(json.dumps({"until_s": time.monotonic() + 600}))
        while not everyone_stopped():
            time.sleep(0.002)
        pauses += 1
        if pauses == 2 and "RANK" in os.environ:
            time.sleep(COLLECTIVE_TIMEOUT_S + 2)
        order.unlink()
        while everyone_stopped():
            time.sleep(0.002)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout(), torch.nn.Linear(64, 1)
    return torch.nn.Sequential(*layers).to(device)


def batches(number=12):
    for _ in range(number):
        time.sleep(0.03 + 0.02 * rank)  # the hook looks for an order every 50 ms
        yield torch.randn(8, 16).to(device) + rank


def plain(model=None, wrap=lambda function: function):
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters())
    step = wrap(optimizer.step)
    for batch in batches():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        step()
    return model


def accumulation():
    model, scaler = network(), torch.amp.GradScaler(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.randn(96, 16), 8, shuffle=True)):
        time.sleep(0.03)
        scaler.scale(model(batch.to(device)).square().mean()).backward()
        if index % 3 == 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def two_optimizers():
    model = network()
    first, second = torch.optim.Adam(model[0].parameters()), torch.optim.LBFGS(model[3].parameters(), max_iter=2)
    for batch in batches():

        def loss(batch=batch):
            model.zero_grad()
            (value := model(batch).square().mean()).backward()
            return value

        first.step(loss)
        second.step(loss)
    return model


def inference():
    model = network()
    with torch.inference_mode():
        for batch in torch.utils.data.DataLoader(torch.randn(96, 16), 8):
            time.sleep(0.03)
            model(batch.to(device))  # this moves the running means
    return model


def compiled():
    """The step's hooks are traced with it. Only the loader is left to pause at."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for batch in torch.utils.data.DataLoader(torch.randn(96, 16), 8):
        time.sleep(0.03)
        model(batch).square().mean().backward()
        step()
    print("graph breaks", sum(torch._dynamo.utils.counters["graph_break"].values()))
    return model


def ddp():
    torch.distributed.init_process_group("gloo")
    group = torch.distributed.new_group(timeout=timedelta(seconds=COLLECTIVE_TIMEOUT_S))
    model = plain(torch.nn.parallel.DistributedDataParallel(network(), process_group=group))
    torch.distributed.destroy_process_group()
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch, index):
            time.sleep(0.03)
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=device, max_epochs=1, accumulate_grad_batches=2, **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(96, 16), 8, shuffle=True))
    return module


def language_model():
    import transformers

    transformers.set_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))


def trainer():
    import transformers

    model = language_model()
    model.register_forward_hook(lambda *_: time.sleep(0.03))
    samples = [dict.fromkeys(("input_ids", "labels"), [index % 50] * 8) for index in range(96)]
    options = {"save_strategy": "no", "report_to": "none", "use_cpu": device == "cpu", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("trained", num_train_epochs=1, **options)
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    return model


def generate():
    model = language_model()
    for batch in batches():
        words = model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2, do_sample=True, pad_token_id=0)
        model.lm_head.weight.data[words[0, -1]] += batch[0, :8]
    return model


if "PAUSE_ME" in os.environ and not rank:
    threading.Thread(target=keep_pausing, daemon=True).start()
for kind in sys.argv[2:]:
    before, digest = pauses, hashlib.sha256()
    for tensor in globals()[kind]().state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    os.write(1, f"\nresult {kind}-{rank} {digest.hexdigest()} {pauses - before}\n".encode())
