#!/usr/bin/env python3
"""Fits y = 3x by gradient descent. It stands in for training in the other examples, and needs no framework."""

import argparse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

points = [(x / 10, 3 * x / 10) for x in range(10)]
slope = 0.0
for _ in range(options.steps):
    slope -= options.lr * sum(2 * (slope * x - y) * x for x, y in points) / len(points)
print(f"loss {sum((slope * x - y) ** 2 for x, y in points) / len(points):.6f}")
