"""Trains a small classifier on synthetic data, on a GPU if one is visible.

gpuq submit --mem 2G python examples/train_pytorch.py --epochs 20
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES, SAMPLES = 64, 10, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier on synthetic data.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--width", type=int, default=512, help="units in each hidden layer")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES)
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(dim=1)
    batches = DataLoader(TensorDataset(inputs, labels), batch_size=options.batch_size, shuffle=True)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"training on {device}")
    width = options.width
    layers = nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, CLASSES)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)

    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch, targets in batches:
            loss = nn.functional.cross_entropy(model(batch.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(batches):.4f}", flush=True)


if __name__ == "__main__":
    main()
