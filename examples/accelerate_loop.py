"""A loop under Accelerate, within a memory budget. It downloads nothing.

python examples/accelerate_loop.py --budget 40MiB --record run.memfit
accelerate launch examples/accelerate_loop.py --budget 40MiB
"""

import argparse
import contextlib

import torch
from accelerate import Accelerator
from torch import nn

import memfit


def train(budget):
    torch.manual_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    layers = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.utils.data.DataLoader(torch.randn(96, 128, 64), batch_size=16)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    if budget:
        memfit.fit(model, budget, optimizer=optimizer)  # After prepare(), which moves the model.

    for batch in batches:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(batch), batch.flip(1))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.4f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", help='a size, or "auto"')
    parser.add_argument("--record", metavar="FILE", help="also leaves a post-mortem")
    parser.add_argument("--limit", help="makes the device this small, with --record")
    args = parser.parse_args(arguments)
    with memfit.record(args.record, limit=args.limit) if args.record else contextlib.nullcontext():
        train(args.budget)


if __name__ == "__main__":
    main()
