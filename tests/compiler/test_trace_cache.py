"""A restart reads its traces from disk, and only those that were made for the same program."""

import pytest
import torch
from support.models import WIDTH, Stack, job
from torch import nn

from memfit._torch import capture


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear, self.drop, self.factor = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), factor

    def forward(self, x):
        return x + self.drop(self.linear(x).tanh() * self.factor)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Trains as a new process would, checks that against plain training, and counts the traces."""
    monkeypatch.setenv("MEMFIT_CACHE_DIR", str(tmp_path))
    found, trace = [], capture.trace_joint
    monkeypatch.setattr(capture, "trace_joint", lambda *args: found.append(1) or trace(*args))

    def run(factor=2, **options):
        torch.compiler.reset()
        found.clear()
        job(lambda: Stack(block=lambda: Scaled(factor), depth=3), steps=2, **options).check()
        return len(found)

    return run


def test_a_restart_traces_nothing(start):
    assert start() > 0
    assert start() == 0


def test_another_constant_is_traced_anew(start):
    start(factor=2)
    assert start(factor=3) > 0


def test_autocast_is_traced_anew(start):
    def loop(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        return loss.detach()

    start()
    assert start(loop=loop, tolerance=5e-2) > 0


def test_a_damaged_trace_is_ignored_and_replaced(start, tmp_path):
    start()
    for path in (tmp_path / "traces").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert start() > 0
    assert start() == 0
