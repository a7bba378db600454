import torch
from torch import nn

from support.training import Job

WIDTH, ROWS = 32, 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    """Blocks with buffers and dropout. `between` runs after each."""

    def __init__(self, between=None, block=Block, depth=6):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.between = between

    def features(self, x):
        for block in self.blocks:
            x = block(x)
            if self.between:
                x = self.between(x)
        return x

    def forward(self, x):
        return self.features(x).square().mean()


def graph_break(x):
    torch._dynamo.graph_break()
    return x


def rows(step=0, count=ROWS):
    return (torch.randn(count, WIDTH),)


def job(make=Stack, **options):
    return Job(make, options.pop("batch", rows), **options)
