"""A small model, a loop, and ways to ask a recording."""

import gc
import sys
from collections import Counter

import torch
from torch import nn

import memfit

WIDTH, ROWS = 64, 512
ROW_BYTES = 4 * ROWS * WIDTH


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(width), nn.Linear(width, width)

    def forward(self, x):
        x = self.linear(self.norm(x))
        return torch.tanh(x)


class Net(nn.Module):
    def __init__(self, width=WIDTH, depth=4, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Layer(width) for _ in range(depth)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def batch(rows=ROWS, width=WIDTH):
    return torch.randn(rows, width)


def train(model, optimizer, steps=3, passes=1, make_batch=batch, after=None):
    for _ in range(steps):
        for _ in range(passes):
            x = make_batch()
            out = model(x)
            loss = out.square().mean()
            if after:
                after(x, out, loss)
            del out
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def state_of(optimizer):
    return [tensor for own in optimizer.state.values() for tensor in own.values()]


def cpu(recording):
    return recording.summary()["devices"]["cpu"]


def held_before():
    """What earlier tests have left, by category."""
    gc.collect()
    with memfit.record() as recording:
        pass
    return Counter(recording.summary()["devices"].get("cpu", {}).get("at_peak", {}))


def made(recording, **wanted):
    """The allocations of the recording itself that have these fields."""
    fresh = (it for it in recording.allocations() if it.birth_seconds is not None)
    return [it for it in fresh if all(getattr(it, key) == wanted[key] for key in wanted)]


def next_line():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno + 1}"
