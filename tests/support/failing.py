"""A program that leaks, and then runs out of memory while it is below its peak."""

import torch

from support.recorded import Net, batch, train

model, kept = Net(), []
optimizer = torch.optim.AdamW(model.parameters())
train(model, optimizer, 5, after=lambda x, out, loss: kept.append(out.detach()))
model(batch()).repeat(2**14, 1)
