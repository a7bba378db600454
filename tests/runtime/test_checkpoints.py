"""Checkpointing that a model has of its own is left to the plan, wherever it is captured."""

import pytest
import torch
from support.models import WIDTH, Stack, graph_break, job, rows
from torch import nn
from torch.utils.checkpoint import checkpoint


class Wide(nn.Module):
    def __init__(self, inside=None):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 16 * WIDTH), nn.Linear(16 * WIDTH, WIDTH)
        self.gate, self.drop, self.inside = nn.Linear(WIDTH, 16 * WIDTH), nn.Dropout(0.1), inside

    def forward(self, x):
        wide = self.up(x).tanh() * self.gate(x).sigmoid()
        return x + self.drop(self.down(self.inside(wide) if self.inside else wide))


class Checkpointed(Stack):
    def __init__(self, is_reentrant, inside=None, depth=3, is_first_trained=True):
        super().__init__(block=lambda: Wide(inside), depth=depth)
        self.first = nn.Linear(WIDTH, WIDTH).requires_grad_(is_first_trained)
        self.last, self.is_reentrant = nn.Linear(WIDTH, WIDTH), is_reentrant

    def features(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return self.last(x)


def has_taken_over(plan):
    return any("taken over" in note for note in plan.notes)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_plan_cuts_finer_than_the_models_own_checkpoints(is_reentrant):
    _, fitted = job(lambda: Checkpointed(is_reentrant), tolerance=1e-4).check(lambda peak: peak / 2)
    assert has_taken_over(fitted.plan)


@pytest.mark.parametrize("depth", [3, 14], ids=["whole", "by block"])
def test_with_room_nothing_is_recomputed(depth):
    _, fitted = job(lambda: Checkpointed(False, depth=depth)).check(2**30)
    assert has_taken_over(fitted.plan)
    assert not fitted.plan.recomputed
    assert any("block by block" in note for note in fitted.plan.notes) == (depth > 3)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("depth", [3, 14], ids=["whole", "by block"])
def test_a_reentrant_region_without_a_trained_input_still_gets_no_gradient(depth):
    make = lambda: Checkpointed(True, depth=depth, is_first_trained=False)  # noqa: E731
    _, fitted = job(make, steps=1).check(2**30)
    assert fitted.states[0]["grad blocks.0.up.weight"] is None


@pytest.mark.parametrize("depth", [3, 14], ids=["whole", "by block"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_region_that_is_not_captured_is_no_worse_than_it_was(is_reentrant, depth):
    broken = job(lambda: Checkpointed(is_reentrant, graph_break, depth), batch=rows)
    budget = lambda peak: (1.1 if depth == 3 else 3) * peak  # noqa: E731
    broken.check(budget)
    broken.steps = 1
    _, fitted = broken.check(budget)
    assert any("switch it off" in note for note in fitted.plan.notes)


@pytest.mark.parametrize("depth", [3, 14], ids=["whole", "by block"])
def test_a_batch_norm_in_a_region_still_updates_its_statistics_twice(depth):
    make = lambda: Checkpointed(False, nn.BatchNorm1d(16 * WIDTH), depth)  # noqa: E731
    _, fitted = job(make, steps=2).check(2**30)
    counts = [own for name, own in fitted.states[0].items() if "num_batches_tracked" in name]
    assert {int(count) for count in counts} == {2 * depth}


def test_a_checkpoint_outside_a_fitted_model_is_left_alone():
    job(lambda: Checkpointed(False), steps=1).check(2**30)
    runs, x = [], torch.ones(3, requires_grad=True)
    checkpoint(lambda x: runs.append(1) or x.sin().sin(), x, use_reentrant=False).sum().backward()
    assert len(runs) == 2
