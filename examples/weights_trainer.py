"""Publishes a model's weights once a second, for weights_server.py. By default they are 988 MB."""

import argparse
import time

import tensorpier as tp
import torch
from tensorpier.torch import publish


def make_model(rows: int) -> torch.nn.Module:
    return torch.nn.ParameterList(torch.zeros(rows, 896, dtype=torch.bfloat16) for _ in range(290))


def train(model: torch.nn.Module, steps: int, period: float) -> None:
    pier = tp.connect()
    for step in range(steps):
        due = time.monotonic() + period

        # Stands in for an optimizer. A server can tell each weight's step, and its half.
        for weight in model.parameters():
            left, right = weight.detach().chunk(2, dim=1)
            left.fill_(step % 256)
            right.fill_(-(step % 256))

        publish(pier, "weights", model, meta={"step": str(step)})
        time.sleep(max(0, due - time.monotonic()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1901)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--period", type=float, default=1, help="seconds")
    options = parser.parse_args()
    train(make_model(options.rows), options.steps, options.period)
