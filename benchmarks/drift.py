"""Whether sums over slices make bfloat16 training drift more than another order of summation does.

Every run starts from the same weights and sees the same batches. The other plain runs see each
batch's rows in another order, or in parts, which changes nothing but the order of the sums.

A loss that is divided, as under gradient accumulation, adds a second effect. Slices that make their
gradients in the forward pass are scaled afterwards, so their control is a plain run that is too.
"""

import argparse
import statistics

import torch
from torch import nn
from torch.nn import functional as F

import memfit

WORDS, WIDTH, TOKENS = 1024, 16, 1024
SLICED = {
    "Sliced, loss in the model": {"budget": "5MiB"},
    "Sliced, loss outside": {"budget": "5MiB", "is_outside": True},
}
CONTENDERS = {
    1: {
        "Plain, another order of rows": {"order": 1},
        "Plain, accumulated in eight parts": {"parts": 8},
        **SLICED,
    },
    3: {"Plain, the gradients divided instead": {"is_late": True}, **SLICED},
}
"""The runs for each divisor of the loss."""


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids, labels=None):
        logits = self.head(self.mix(self.embed(ids))).float()
        return logits if labels is None else F.cross_entropy(logits, labels)


def train(seed, steps, divisor=1, order=0, budget=None, is_outside=False, parts=1, is_late=False):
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
            (loss / (parts if is_late else divisor * parts)).backward()
            losses[-1] += loss.item() / parts
        for parameter in model.parameters() if is_late else ():
            parameter.grad /= divisor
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
    print("| Loss | Run | Distance of the weights | Largest difference in the last losses |")
    print("|---|---|---|---|")
    for divisor, contenders in CONTENDERS.items():
        plain = [train(seed, options.steps, divisor) for seed in range(options.seeds)]
        for name, settings in contenders.items():
            distances, differences = [], []
            for seed, (first, last, loss) in enumerate(plain):
                _, own, own_loss = train(seed, options.steps, divisor, **settings)
                distances.append((((own - last) ** 2).sum() / ((last - first) ** 2).sum()) ** 0.5)
                differences.append(abs(own_loss - loss))
            error = statistics.stdev(map(float, distances)) / len(distances) ** 0.5
            distance = f"{statistics.fmean(distances):.2%} ± {error:.2%}"
            kind = "As it is" if divisor == 1 else f"Divided by {divisor}"
            print(f"| {kind} | {name} | {distance} | {max(differences):.5f} |", flush=True)


if __name__ == "__main__":
    main()
