"""Trains a model twice, plain and fitted under a hard limit, and compares everything."""

import contextlib
import gc
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import memfit
from support import meter


def plain_loop(model, batch):
    loss = model(*batch)
    loss.backward()
    return loss.detach()


def copied(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy().copy()


def state_of(model):
    state = {f"buffer {name}": copied(buffer) for name, buffer in model.named_buffers()}
    for name, parameter in model.named_parameters():
        if type(parameter) is not torch.nn.Parameter:
            continue  # A quantised weight is frozen, and is no array of numbers.
        state |= {f"weight {name}": copied(parameter), f"grad {name}": copied(parameter.grad)}
    generators = [torch.get_rng_state()]
    if any(parameter.is_cuda for parameter in model.parameters()):
        generators.append(torch.cuda.get_rng_state())
    return state | {"generator": np.concatenate([it.numpy() for it in generators])}


def assert_same(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    scale = max(
        (np.abs(v).max() for k, v in want.items() if k.startswith("grad") and v is not None),
        default=0,
    )
    for key, expected in want.items():
        if expected is None or got[key] is None or key == "generator":
            assert np.array_equal(got[key], expected), key
        else:
            error = np.abs(got[key] - expected).max(initial=0)
            assert error <= tolerance * (np.abs(expected).max(initial=0) + 0.1 * scale), key


@dataclass
class Outcome:
    states: list = field(default_factory=list)
    peaks: list = field(default_factory=list)
    budgets: list = field(default_factory=list)
    plan: memfit.Plan | None = None


@dataclass
class Job:
    """`make` gives the model, and `batch(step)` its arguments."""

    make: object
    batch: object
    loop: object = plain_loop
    steps: int = 3
    tolerance: float = 1e-5

    def run(self, budget=None, enforce=True, **options):
        gc.collect()
        torch.manual_seed(0)
        model, outcome = self.make(), Outcome()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        is_hard = isinstance(budget, int) and enforce
        with meter.limit(budget) if is_hard else contextlib.nullcontext():
            if budget is not None:
                memfit.fit(model, budget, optimizer=optimizer, **options)
            for step in range(self.steps):
                meter.counters.peak = meter.counters.live
                loss = self.loop(model, self.batch(step))
                outcome.peaks.append(meter.counters.peak)
                with meter.limit(2**62):
                    outcome.states.append(state_of(model) | {"loss": copied(loss)})
                meter.counters.peak = meter.counters.live
                optimizer.step()
                optimizer.zero_grad()
                outcome.peaks[-1] = max(outcome.peaks[-1], meter.counters.peak)
                if budget is not None:
                    outcome.plan = memfit.plan_of(model)
                    outcome.budgets.append(budget if is_hard else outcome.plan.budget_bytes)
        return outcome

    def refusal(self, budget=1024, enforce=False, **options):
        with pytest.raises(memfit.BudgetError) as caught:
            self.run(budget, enforce, **options)
        error = caught.value
        error.__traceback__ = error.__context__ = None
        return error

    def check(self, budget="floor", **options):
        """Gives the plain and the fitted outcome."""
        plain = self.run()
        if budget == "floor":
            budget = self.refusal(**options).min_bytes
        elif callable(budget):
            left_bytes = meter.reset_peak()  # By earlier tests.
            budget = left_bytes + int(budget(max(plain.peaks) - left_bytes))
        fitted = self.run(budget, **options)
        for got, want in zip(fitted.states, plain.states, strict=True):
            assert_same(got, want, self.tolerance)
        for peak, allowed in zip(fitted.peaks, fitted.budgets, strict=True):
            assert peak <= allowed, (fitted.peaks, fitted.budgets)
        return plain, fitted


def share_of_plain(plain, fitted):
    return (max(fitted.peaks) - meter.library_bytes) / (max(plain.peaks) - meter.library_bytes)
