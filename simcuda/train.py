"""Trains a real model on the stand-in runtime, and prints what a pause between steps would give back."""

import argparse
import time

import torch

TOKENS = 256


def language_model(name, batch):
    import transformers

    config = transformers.BertConfig() if name == "bert" else transformers.GPT2Config()
    model = transformers.AutoModel.from_config(config).cuda()

    def forward():
        return model(torch.zeros(batch, TOKENS, dtype=torch.long, device="cuda")).last_hidden_state

    return model, torch.optim.AdamW(model.parameters()), forward


def vision_model(name, batch):
    import torchvision

    model = torchvision.models.get_model(name).cuda()

    def forward():
        return model(torch.empty(batch, 3, 224, 224, device="cuda"))

    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), forward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="bert, gpt2 or one of torchvision's, such as resnet18, resnet50 or vit_b_16")
    parser.add_argument("batch", type=int)
    parser.add_argument("steps", type=int, nargs="?", default=3)
    parser.add_argument("seconds_a_step", type=float, nargs="?", default=0, help="a sleep after each step")
    options = parser.parse_args()

    # PyTorch's own convolutions and attention take their working memory from its allocator, where it can be seen.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    make = language_model if options.model in ("bert", "gpt2") else vision_model
    model, optimizer, forward = make(options.model, options.batch)
    model.train()
    for _ in range(options.steps):
        optimizer.zero_grad()
        loss = forward().sum()
        loss.backward()
        optimizer.step()
        time.sleep(options.seconds_a_step)

    pool, tensors = torch.cuda.memory_reserved() >> 20, torch.cuda.max_memory_allocated() >> 20
    torch.cuda.empty_cache()
    left, live = torch.cuda.memory_reserved() >> 20, torch.cuda.memory_allocated() >> 20
    print(
        f"{options.model} x{options.batch}: tensors peak {tensors} MiB, pool {pool}; "
        f"between steps {live} live, pool {left} once emptied"
    )


if __name__ == "__main__":
    main()
