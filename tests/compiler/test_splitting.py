"""Fitted models go below what recomputation alone can reach, by running operators in slices."""

import json

import pytest
import torch
from support import meter
from support.models import graph_break
from support.training import Job, share_of_plain
from torch import nn
from torch.nn import functional as F

import memfit
from memfit.device.cpu_kernels import CpuKernels

WORDS, WIDTH, LENGTH = 2003, 16, 509
LOGITS_BYTES = 4 * WORDS * LENGTH


class Speaker(nn.Module):
    """Its logits make the peak. The head is tied, and no row count divides."""

    def __init__(self, between=None, cap=None, **loss_options):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.words.weight
        self.between, self.cap, self.loss_options = between, cap, loss_options

    def scores(self, hidden):
        scores = self.head(hidden)
        return self.cap * (scores / self.cap).tanh() if self.cap else scores

    def forward(self, tokens, labels):
        hidden = self.mix(self.words(tokens))
        scores = self.scores(self.between(hidden) if self.between else hidden)[:, :-1].float()
        return F.cross_entropy(scores.flatten(0, 1), labels[:, 1:].flatten(), **self.loss_options)


def text(step=0, length=LENGTH):
    tokens = torch.randint(WORDS, (1, length))
    return tokens, tokens.masked_fill(torch.rand(1, length) < 0.3, -100)


def scaled_loop(model, batch):
    loss = model(*batch)
    (loss * 0.37).backward()
    return loss.detach()


def job(make=Speaker, batch=text, loop=scaled_loop, tolerance=1e-4, **options):
    return Job(make, batch, loop, tolerance=tolerance, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"label_smoothing": 0.1, "cap": 30.0}, {"between": graph_break}],
    ids=["mean", "sum", "smoothed and capped", "after a graph break"],
)
def test_a_step_fits_in_less_than_its_logits(options):
    plain, fitted = job(lambda: Speaker(**options)).check(lambda _: LOGITS_BYTES // 2)
    assert share_of_plain(plain, fitted) < 0.2
    assert fitted.plan.peak_bytes == pytest.approx(fitted.peaks[-1], rel=0.05)


class RowWeighted(Speaker):
    def forward(self, tokens, labels):
        losses = super().forward(tokens, labels)
        return (losses * tokens[0, 1:] / WORDS).mean()


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (Speaker, True),
        (lambda: Speaker(reduction="sum", cap=30.0), True),
        (lambda: RowWeighted(reduction="none"), True),
        (lambda: Speaker(weight=torch.linspace(0.5, 2, WORDS)), False),
        (lambda: Speaker(label_smoothing=0.1), False),
    ],
    ids=["mean", "sum", "for each row", "class weights", "smoothed"],
)
def test_a_sliced_cross_entropy_makes_no_tensor_of_zeros(make, is_fused):
    _, fitted = job(make, steps=2).check(lambda _: LOGITS_BYTES // 2)
    model = memfit.fit(make(), fitted.budgets[-1], optimizer=[])
    for _ in range(2):
        model.zero_grad()
        with torch.profiler.profile() as profile:
            scaled_loop(model, text())
    assert ("aten::nll_loss_backward" in {own.name for own in profile.events()}) != is_fused


def test_a_batch_without_labels_gives_zero_gradients_in_slices():
    model = memfit.fit(Speaker(), 0.0, optimizer=[])
    tokens, _ = text()
    for _ in range(2):
        model.zero_grad()
        assert scaled_loop(model, (tokens, torch.full_like(tokens, -100))).isnan()
        assert not any(parameter.grad.any() for parameter in model.parameters())
    assert "slices of" in str(memfit.plan_of(model))


def test_on_the_cpu_a_loose_budget_takes_slices_that_the_allocator_can_reuse(monkeypatch):
    def peak_bytes():
        plan = job(steps=1).run(2 * LOGITS_BYTES + meter.reset_peak()).plan
        assert "slices of" in str(plan)
        return plan.peak_bytes

    large_bytes = peak_bytes()
    monkeypatch.setattr(CpuKernels, "most_reused_bytes", LOGITS_BYTES // 8)
    assert peak_bytes() <= large_bytes - LOGITS_BYTES // 10


def test_a_sliced_loss_makes_its_logits_once():
    _, fitted = job(steps=2).check(lambda _: LOGITS_BYTES // 2)
    model = memfit.fit(Speaker(), fitted.budgets[-1], optimizer=[])
    for _ in range(2):
        model.zero_grad()
        with torch.profiler.profile(record_shapes=True) as profile:
            scaled_loop(model, text())
    products = (own for own in profile.events() if own.name.rstrip("_").endswith("mm"))
    factors = (own.input_shapes["add" in own.name :][:2] for own in products)
    multiplications = sum(rows * inner * columns for (rows, inner), (_, columns) in factors)
    # One product gives the logits, and two give the gradients. A fourth would be a recomputation.
    assert multiplications / (LENGTH * WIDTH * WORDS) == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("between", [None, graph_break])
@pytest.mark.parametrize("budget", ["floor", 0.0, 0.1])
def test_the_floor_is_that_of_the_slices(budget, between):
    assert share_of_plain(*job(lambda: Speaker(between)).check(budget)) < 0.25


def test_slices_are_compiled_by_inductor():
    plain, fitted = job(tolerance=1e-3).check(lambda _: LOGITS_BYTES // 2, backend="inductor")
    assert share_of_plain(plain, fitted) < 0.2
    note = next(note for note in fitted.plan.notes if note.startswith("Inductor compiled"))
    compiled, total = (int(word) for word in note.split()[2:5:2])
    assert compiled > total / 2 > 15


def test_the_plan_says_where_it_split_and_what_that_costs():
    plan = job().check(lambda _: LOGITS_BYTES // 2)[1].plan
    [row] = plan.split
    assert row.module == "head"
    assert {"addmm", "_log_softmax", "nll_loss_backward"} <= set(row.operators)
    assert f"head  {row.slices} slices of" in str(plan)
    assert plan.overhead == pytest.approx(row.overhead + sum(it.overhead for it in plan.recomputed))
    assert row.overhead / 2 < plan.least_overhead <= plan.overhead + 1e-9
    assert json.dumps(row._asdict())


def test_a_recording_says_where_the_plan_split():
    model = memfit.fit(Speaker(), 0.0, optimizer=[])
    with memfit.record() as recording:
        model(*text()).backward()
    assert "head runs in" in str(recording.summary()["plans"])


def test_nothing_is_split_where_the_budget_has_room():
    _, fitted = job(tolerance=0.0).check(lambda peak_bytes: 1.2 * peak_bytes)
    assert not fitted.plan.split


def test_without_splitting_the_logits_are_the_floor():
    assert job().refusal(split=False).min_bytes > 2 * LOGITS_BYTES > 4 * job().refusal().min_bytes
    _, fitted = job(tolerance=0.0).check(split=False)
    assert not fitted.plan.split


def test_returned_logits_are_made_whole_but_only_once():
    class Talker(Speaker):
        def forward(self, tokens, labels):
            scores = self.scores(self.words(tokens))
            return F.cross_entropy(scores[0], labels[0]), scores

    def loop(model, batch):
        loss, scores = model(*batch)
        loss.backward()
        return loss.detach() + scores.detach()[0, ::50, 7].sum()

    job(Talker, loop=loop).check(lambda _: 1.5 * LOGITS_BYTES)


def test_slices_follow_changing_lengths_and_accumulated_gradients():
    def loop(model, batch):
        return scaled_loop(model, batch) + scaled_loop(model, text(length=301))

    changing = job(batch=lambda step: text(length=(400, 509, 77, 450)[step]), loop=loop, steps=4)
    changing.check(lambda _: LOGITS_BYTES // 2)


def test_slices_hold_under_autocast():
    def loop(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        return loss.detach()

    assert job(loop=loop, tolerance=5e-2).check(0.0)[1].plan.split


def test_a_second_backward_pass_is_sliced_too():
    def loop(model, batch):
        loss = model(*batch)
        loss.backward(retain_graph=True)
        (2 * loss).backward()
        return loss.detach()

    job(loop=loop).check(lambda _: LOGITS_BYTES // 2)


def test_attention_is_split_by_head_at_batch_size_one():
    class Listener(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(WIDTH, 3 * 8 * 4)

        def forward(self, x):
            query, key, value = self.project(x).unflatten(-1, (3, 8, 4)).permute(2, 0, 3, 1, 4)
            return ((query @ key.mT).softmax(-1) @ value).square().mean()

    plain, fitted = job(Listener, lambda _: (torch.randn(1, 401, WIDTH),)).check()
    assert share_of_plain(plain, fitted) < 0.25
    assert any("_softmax" in row.operators for row in fitted.plan.split)
