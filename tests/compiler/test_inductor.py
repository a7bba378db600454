"""The compiled backend, and that the other needs no compiler."""

import itertools
import os
import re
import subprocess
import sys

import pytest
import torch
from support import meter
from support.models import Stack, graph_break, job, rows
from support.training import share_of_plain
from torch import nn

import memfit
from memfit.compiler.inductor import backend
from memfit.compiler.inductor.pieces import Piece


@pytest.mark.parametrize("between", [None, graph_break])
def test_the_floor_holds_in_compiled_code(between):
    small = job(lambda: Stack(between, depth=3), tolerance=1e-3)
    plain, fitted = small.check(backend="inductor")
    assert share_of_plain(plain, fitted) < 0.7
    compiled, total = map(int, re.search(r"compiled (\d+) of (\d+)", str(fitted.plan)).groups())
    assert compiled > total / 2


def test_a_changed_budget_gets_its_own_code():
    model, batch = Stack(block=lambda: nn.Sequential(nn.Linear(32, 32), nn.GELU())), rows()

    def peak_bytes(ratio):
        memfit.fit(model, ratio, optimizer=[], backend="inductor")
        for _ in range(2):
            model.zero_grad()
            meter.reset_peak()
            model(*batch).backward()
        assert meter.counters.peak <= memfit.plan_of(model).budget_bytes
        return meter.counters.peak

    high, low, high_again = map(peak_bytes, (1.0, 0.0, 1.0))
    assert low < 0.6 * high
    assert high_again == high


def test_forward_and_backward_drop_the_same_units():
    def drop(x):
        for _ in range(4):
            x = nn.functional.dropout(x, 0.25) * 2
        return x

    x = torch.ones(2**16, requires_grad=True)
    fitted = memfit.fit(lambda x: drop(x).double().sum(), 0.0, optimizer=[], backend="inductor")
    masks = []
    for _ in range(2):
        total = fitted(x)
        (gradient,) = torch.autograd.grad(total, x)
        assert gradient.sum().item() == pytest.approx(total.item(), rel=1e-5)
        masks.append(gradient.numpy() > 0)
    assert (masks[0] != masks[1]).any()


def test_dropout_does_not_cut_a_program_into_pieces():
    def make():
        return nn.Sequential(*(own for _ in range(4) for own in (nn.Linear(32, 32), nn.Dropout())))

    def loop(model, batch):
        (loss := model(*batch).square().mean()).backward()
        return loss.detach()

    _, fitted = job(make, loop=loop, tolerance=1e-3).check(
        lambda peak: 2 * peak, backend="inductor"
    )
    assert re.search(r"in (\d+) pieces", str(fitted.plan))[1] == "2"


NO_COMPILER = """
import sys, torch, memfit
from torch import nn
model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(8, 8), nn.GELU())))
memfit.fit(model, 0.5, optimizer=[], backend=sys.argv[1])
for _ in range(2):
    model(torch.randn(4096, 8)).sum().backward()
assert memfit.plan_of(model).recomputed and model[0].weight.grad.any()
"""


@pytest.mark.parametrize(("backend", "warns"), [("eager", False), ("inductor", True)])
def test_without_a_compiler(backend, warns, tmp_path):
    bare = os.environ | {"PATH": "", "CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", NO_COMPILER, backend]
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("Inductor could not compile" in done.stderr) == warns


def test_a_plan_for_inductor_knows_that_a_fused_chain_allocates_less():
    class Chain(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return sum([x * factor for factor in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)])

    def plan(backend):
        small = job(lambda: Stack(block=lambda: Chain(32, 32), depth=2), tolerance=1e-3)
        return small.check(lambda peak: 1.2 * peak, backend=backend)[1].plan

    eager, compiled = plan("eager"), plan("inductor")
    assert compiled.frontier[0].peak_bytes < 0.7 * eager.frontier[0].peak_bytes
    assert re.search(r"compiled (\d+) of \1 ", str(compiled))


@pytest.mark.parametrize("share", [0.5, 2])
def test_changing_lengths_share_compiled_code(share, monkeypatch):
    def block():
        return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(), nn.Linear(128, 32))

    def batch(step):
        marks.append((len(compiles), len(runs)))
        return (torch.randn(4, lengths[step], 32),)

    lengths, marks, compiles, runs = [200, 256, 250, 241, 199, 163, 255], [], [], []
    compile_graph, run = backend.compile_graph, Piece.__call__
    monkeypatch.setattr(
        backend, "compile_graph", lambda *a: compiles.append(1) or compile_graph(*a)
    )
    monkeypatch.setattr(Piece, "__call__", lambda *args: runs.append(1) or run(*args))
    varying = job(
        lambda: Stack(block=block, depth=2), batch=batch, steps=len(lengths), tolerance=1e-3
    )
    varying.check(lambda peak: share * peak, backend="inductor")
    marks = [*marks[-3:], (len(compiles), len(runs))]
    assert len({count for count, _ in marks}) == 1
    assert all(before[1] < after[1] for before, after in itertools.pairwise(marks))
