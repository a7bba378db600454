"""Seeded random programs train as in eager, at their floor. MEMFIT_SEEDS=n tries n of them."""

import os
import random

import pytest
import torch
from support.models import graph_break
from support.slices import check_every_slicing
from support.training import Job
from torch import nn
from torch.nn import functional as F

ROWS, LENGTH, WIDTH = 6, 40, 16


def attention(q, k, v, dropout):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def in_place(a, b):
    a = a * 0.5
    a[:, ::2] += b[:, ::2]
    a[..., :3].mul_(2)
    return a.relu_()


def on_channels(module):
    return module, lambda m, a, b: m(a.transpose(1, 2)).transpose(1, 2)


STEPS = [
    lambda: (nn.Linear(WIDTH, WIDTH), lambda m, a, b: m(a)),
    lambda: (nn.Linear(WIDTH, 2 * WIDTH), lambda m, a, b: F.glu(m(a))),
    lambda: (nn.Linear(2 * WIDTH, WIDTH), lambda m, a, b: m(torch.cat([a, b], -1))),
    lambda: (nn.Linear(WIDTH, 3 * WIDTH), lambda m, a, b: attention(*m(a).chunk(3, -1), 0.0)),
    lambda: (nn.Linear(WIDTH, WIDTH), lambda m, a, b: attention(m(a), b, a, 0.2)),
    lambda: (nn.LayerNorm(WIDTH), lambda m, a, b: m(a + b)),
    lambda: (nn.RMSNorm(WIDTH), lambda m, a, b: m(a)),
    lambda: (nn.PReLU(), lambda m, a, b: m(a - b)),
    lambda: (nn.Embedding(WIDTH, WIDTH), lambda m, a, b: a + m(torch.arange(LENGTH) % WIDTH)),
    lambda: (
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        lambda m, a, b: m(a),
    ),
    lambda: on_channels(nn.BatchNorm1d(WIDTH)),
    lambda: on_channels(nn.GroupNorm(2, WIDTH)),
    lambda: on_channels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    lambda: on_channels(nn.Conv1d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH)),
    lambda: on_channels(nn.Sequential(nn.AvgPool1d(2), nn.Upsample(scale_factor=2.0))),
    lambda: (None, lambda m, a, b: F.dropout(a, 0.3) + b),
    lambda: (None, lambda m, a, b: F.gelu(a) * b.sigmoid()),
    lambda: (None, lambda m, a, b: a.tanh() * a.sin() - b.detach()),
    lambda: (None, lambda m, a, b: (a @ b.mT).softmax(-1) @ a),
    lambda: (None, lambda m, a, b: a.flip(1).cumsum(1) / LENGTH + b.mean(0)),
    lambda: (None, lambda m, a, b: a.split(WIDTH // 2, -1)[1].repeat(1, 1, 2)),
    lambda: (None, lambda m, a, b: torch.where(torch.rand_like(a) > 0.5, a, b)),
    lambda: (None, lambda m, a, b: a.double().exp().log1p().float()),
    lambda: (None, lambda m, a, b: b[:, :1].expand_as(a) + a),
    lambda: (
        None,
        lambda m, a, b: torch.view_as_real(torch.fft.rfft(a))[..., 1:, :].flatten(2) / 4,
    ),
    lambda: (None, lambda m, a, b: in_place(a, b)),
    lambda: (None, lambda m, a, b: graph_break(a) * 1.5),
]


class Step(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.inner, self.function = module, function

    def forward(self, a, b):
        return self.function(self.inner, a, b)


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        makers = [STEPS[0], *choose.choices(STEPS, k=choose.randint(5, 11))]
        self.steps = nn.ModuleList(Step(*make()) for make in makers)
        self.wiring = [
            (choose.choice([k, k, k, choose.randint(0, k)]), choose.randint(0, k))
            for k in range(len(makers))
        ]
        self.extra = choose.randint(1, len(makers))

    def forward(self, x):
        values = [x]
        for step, (a, b) in zip(self.steps, self.wiring, strict=True):
            values.append(step(values[a], values[b]))
        return (values[-1] - x).square().mean() + values[1].mean(), values[self.extra]


def loop(model, batch):
    loss = model(*batch)[0]
    loss.backward()
    return loss.detach()


def random_job(seed, tolerance=2e-4):
    return Job(
        lambda: Program(seed),
        lambda _: (torch.randn(ROWS, LENGTH, WIDTH),),
        loop,
        tolerance=tolerance,
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMFIT_SEEDS", 16))))
def test_a_random_model_trains_as_in_eager_within_its_budget(seed):
    budget, capture = [("floor", True), (0.0, True), (0.4, True), ("floor", False)][seed % 4]
    random_job(seed).check(budget, capture=capture)


@pytest.mark.parametrize("seed", [76, 84, 204], ids=["unread", "unread and cut", "cut"])
def test_a_plain_step_allows_for_results_that_only_a_variable_holds(seed):
    random_job(seed).check()


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMFIT_SEEDS", 16)) // 8))
def test_random_models_give_the_same_however_they_are_sliced(seed):
    x, models = torch.randn(ROWS, LENGTH, WIDTH), [Program(4 * seed + k) for k in range(4)]
    sliced = [check_every_slicing(model, x, tolerance=2e-4) for model in models]
    assert any(sliced)


@pytest.mark.parametrize("seed", range(101, 101 + int(os.environ.get("MEMFIT_SEEDS", 16)) // 16))
def test_a_random_model_on_inductor(seed):
    random_job(seed, tolerance=2e-3).check(backend="inductor")
