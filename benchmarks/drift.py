"""Whether sums over slices make bfloat16 training drift more than another order of summation does.

Every run starts from the same weights and sees the same batches. The other plain runs see each
batch's rows in another order, or in parts, which changes nothing but the order of the sums.
"""

import argparse
import statistics

import torch
from torch import nn
from torch.nn import functional as F

import memfit

WORDS, WIDTH, TOKENS = 2048, 32, 1024


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids, labels=None):
        logits = self.head(self.mix(self.embed(ids))).float()
        return logits if labels is None else F.cross_entropy(logits, labels)


def train(seed, steps, order=0, budget=None, is_outside=False, parts=1):
    """Gives the weights before and after, and the mean loss of the last tenth of the steps."""
    torch.manual_seed(seed)
    model, losses = Bigrams().bfloat16(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    first = torch.cat([own.detach().float().flatten() for own in model.parameters()])
    if budget:
        memfit.fit(model, budget, optimizer=optimizer)
    rows = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(order))
    for _ in range(steps):
        ids = (WORDS * torch.rand(TOKENS) ** 3).long()
        labels = (7 * ids + torch.randint(8, ids.shape)) % WORDS
        losses.append(0.0)
        for own, wanted in zip(ids[rows].chunk(parts), labels[rows].chunk(parts), strict=True):
            loss = F.cross_entropy(model(own), wanted) if is_outside else model(own, wanted)
            (loss / (3 * parts)).backward()
            losses[-1] += loss.item() / parts
        optimizer.step()
        optimizer.zero_grad()
    assert not budget or is_outside or memfit.plan_of(model).split
    last = torch.cat([own.detach().float().flatten() for own in model.parameters()])
    return first.numpy(), last.numpy(), statistics.mean(losses[-steps // 10 :])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    contenders = {
        "Plain, another order of rows": {"order": 1},
        "Plain, accumulated in two halves": {"parts": 2},
        "Plain, accumulated in eight parts": {"parts": 8},
        "Sliced, loss in the model": {"budget": "10MiB"},
        "Sliced, loss outside": {"budget": "10MiB", "is_outside": True},
    }
    rows = {name: ([], []) for name in contenders}
    for seed in range(options.seeds):
        first, plain, plain_loss = train(seed, options.steps)
        for name, settings in contenders.items():
            _, own, loss = train(seed, options.steps, **settings)
            rows[name][0].append(
                f"{(((own - plain) ** 2).sum() / ((plain - first) ** 2).sum()) ** 0.5:.2%}"
            )
            rows[name][1].append(f"{loss - plain_loss:+.5f}")
    print("| Run | Distance of the weights | Difference in the last losses |\n|---|---|---|")
    for name, (distances, differences) in rows.items():
        print(f"| {name} | {', '.join(distances)} | {', '.join(differences)} |")


if __name__ == "__main__":
    main()
