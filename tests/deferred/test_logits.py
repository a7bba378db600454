"""Logits that are computed when they are read: every use gives what plain PyTorch gives."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from support import meter
from support.models import graph_break
from support.training import Job, copied, share_of_plain
from torch import nn
from torch.nn import functional as F

import memfit
from memfit.deferred.tensor import Deferred

WORDS, WIDTH, SHAPE = 1500, 16, (2, 200)
LOGITS_BYTES = 4 * WORDS * SHAPE[0] * SHAPE[1]


class Language(nn.Module):
    def __init__(self, finish=None, before_loss=None, has_bias=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=has_bias)
        self.finish, self.before_loss = finish, before_loss

    def forward(self, ids, labels=None):
        logits = self.head(self.mix(self.embed(ids)).tanh())
        logits = self.finish(logits) if self.finish else logits
        if labels is None:
            return None, logits
        if self.before_loss:
            self.before_loss(None)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def batch(step=0):
    ids = torch.randint(WORDS, SHAPE)
    return ids, ids.roll(1, 1)


def masked(labels):
    return labels.masked_fill(labels % 3 > 0, -100)


def entropy(logits):
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def teacher(logits):
    return torch.linspace(0, 3, WORDS, device=logits.device).softmax(0).expand(logits.shape)


IN_SLICES = {
    "shifted": lambda x, y: F.cross_entropy(x[:, :-1].reshape(-1, WORDS), y[:, 1:].flatten()),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, reduction="sum") / 7,
    "ignored": lambda x, y: F.cross_entropy(x.view(-1, WORDS), masked(y).view(-1)),
    "smoothed": lambda x, y: nn.CrossEntropyLoss(
        torch.linspace(1, 2, WORDS, device=y.device), label_smoothing=0.1
    )(x.flatten(0, 1), masked(y).flatten()),
    "each token": lambda x, y: F.cross_entropy(x.mT, masked(y), reduction="none").square().mean(),
    "labelled rows": lambda x, y: F.cross_entropy(x[y % 3 == 0], y[y % 3 == 0]),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x / 2, dim=2).flatten(0, 1), y.flatten()),
    "gathered": lambda x, y: (
        x[:, :-1].log_softmax(-1).gather(2, y[:, 1:, None]).mean(1).square().sum()
    ),
    "by logsumexp": lambda x, y: (
        torch.gather(x, dim=-1, index=y[..., None])[..., 0]
        - torch.stack([torch.logsumexp(row, dim=-1) for row in x])
    ).mean(),
    "indexed": lambda x, y: (
        x.flatten(0, 1).log_softmax(1)[torch.arange(400), y.flatten() - 5].mean()
    ),
    "entropy": lambda x, y: entropy(x).mean(),
    "capped": lambda x, y: F.cross_entropy((3 * (x / 3).tanh()).double().mT, y),
    "top": lambda x, y: x.softmax(-1).topk(5).values.sum() + x.max(-1, keepdim=True).values.mean(),
    "accuracy": lambda x, y: x.mean() * (x.argmax(-1) != y).sum() + x.detach().amax(),
    "distilled": lambda x, y: F.kl_div(x.log_softmax(-1), teacher(x), reduction="batchmean"),
    "soft labels": lambda x, y: F.cross_entropy(x.mT, teacher(x).mT),
    "against itself": lambda x, y: F.mse_loss(x.chunk(2)[0], x.chunk(2)[1].detach()),
    "some words": lambda x, y: (
        x[..., 100:900].logsumexp(-1).mean() + x.detach()[:, -1, 3].sum() + x.new_ones(())
    ),
    "weighted": lambda x, y: (x.square() * (y % 2)[..., None]).sum((0, 2)).mean(),
    "categorical": lambda x, y: (
        -torch.distributions.Categorical(logits=x, validate_args=False).entropy().mean()
    ),
}


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def plain_loss(x, y):
    return F.cross_entropy(x.mT, y)


def changed_in_place(x, y):
    before = x * 2
    x /= 3
    x[..., 0] = -5.0
    return plain_loss(x, y) + plain_loss(before, y)


def changed_through_a_view(x, y):
    shifted = x[:, 1:]
    x[0].mul_(0.5)
    return plain_loss(Reversed.apply(shifted), y[:, 1:])


def hooked_later(x, y):
    loss = plain_loss(x * 2, y)
    x.register_hook(lambda gradient: gradient.clamp(min=0))
    return loss


def penalised(x, y):
    (gradient,) = torch.autograd.grad(plain_loss(x, y), x, create_graph=True)
    return gradient.square().sum() * 1e4


def through_bytes(x, y):
    torch.save(x, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    array = x.detach().cpu().numpy()
    assert np.array_equal(array, copied(loaded))
    assert np.allclose(array[0, 0], x[0, 0].tolist())
    assert torch.equal(copy.deepcopy(x.detach()), loaded)
    assert "tensor([[[" in repr(x)
    return plain_loss(x, y)


WHOLE = {
    "across rows": lambda x, y: x.softmax(1).square().sum(),
    "last token": lambda x, y: (x[:, -1] @ x[:, -1].T).sum(),
    "joined": lambda x, y: torch.cat([x, x]).cumsum(-1).mean(),
    "custom function": lambda x, y: plain_loss(Reversed.apply(x) * 2, y),
    "changed in place": changed_in_place,
    "changed through a view": changed_through_a_view,
    "hooked later": hooked_later,
    "penalised": penalised,
    "through bytes": through_bytes,
    "squeezed": lambda x, y: plain_loss(x[None].squeeze_(0), y),
    "random": lambda x, y: plain_loss(F.dropout(x, 0.5), y),
}


def outside(use, make=Language, **options):
    def loop(model, given):
        logits = model(given[0])[1]
        kinds.append(type(logits))
        (loss := use(logits, given[1])).backward()
        return loss.detach()

    kinds = []
    return Job(make, batch, loop, steps=2, tolerance=2e-4, **options), kinds


@pytest.mark.parametrize("use", IN_SLICES)
def test_a_loss_outside_the_model_runs_in_slices(use):
    job, _ = outside(IN_SLICES[use], lambda: Language(has_bias=True))
    job.check(meter.reset_peak() + LOGITS_BYTES)


@pytest.mark.parametrize("use", WHOLE)
def test_any_other_use_gets_the_whole_tensor(use):
    job, kinds = outside(WHOLE[use], lambda: Language(has_bias=True))
    job.check(lambda peak: 3 * peak)
    assert kinds[2] is Deferred


@pytest.mark.cuda
@pytest.mark.parametrize("use", ["ignored", "gathered", "hooked later"])
def test_on_a_gpu_under_autocast(use):
    def gradients(budget):
        torch.manual_seed(0)
        model, (ids, labels) = Language().cuda(), (own.cuda() for own in batch())
        with torch.autocast("cuda", torch.bfloat16):
            logits = (memfit.fit(model, budget, optimizer=[]) if budget else model)(ids)[1]
            loss = (IN_SLICES | WHOLE)[use](logits, labels)
        loss.backward()
        return type(logits), [loss, *(own.grad for own in model.parameters())]

    (_, wanted), (kind, got) = gradients(None), gradients("1GiB")
    assert kind is Deferred
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def with_labels(look=lambda logits: None):
    def loop(model, given):
        loss, logits = model(*given)
        look(logits)
        (loss / 3).backward()
        return loss.detach()

    return loop


@pytest.mark.parametrize("finish", [None, lambda x: (x / 30).tanh().float() * 30])
@pytest.mark.parametrize("before_loss", [None, graph_break])
def test_logits_beside_a_loss_take_no_memory(finish, before_loss):
    loop = with_labels(lambda logits: logits[:, :-1].argmax(-1))
    job = Job(lambda: Language(finish, before_loss), batch, loop, tolerance=2e-4)
    assert share_of_plain(*job.check(meter.reset_peak() + LOGITS_BYTES)) < 0.3


@pytest.mark.parametrize("before_loss", [None, graph_break])
def test_retain_grad_sees_the_gradient_of_the_models_own_loss(before_loss):
    def loop(model, given):
        loss, logits = model(*given)
        logits.retain_grad()
        loss.backward()
        return logits.grad[:, :3].clone()

    Job(lambda: Language(None, before_loss), batch, loop, steps=1).check(lambda peak: 3 * peak)


@pytest.mark.parametrize("count", [200, 6])
@pytest.mark.parametrize("how", ["optimizer", "by hand", "in backward"])
def test_logits_keep_their_values_after_the_step(how, count):
    model = Language()
    model.embed, model.mix = nn.Embedding(WORDS, 32), nn.Linear(32, 32)
    model.head = nn.Linear(32, 12_000)
    ids, labels = (own[:, :count] for own in batch())
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
    options = {"optimizer": [] if how == "by hand" else optimizer}
    wanted = copied(model(ids)[1])
    memfit.fit(model, "1GiB", step_in_backward=how == "in backward", **options)
    loss, logits = model(ids, labels)
    loss.backward()
    if how == "by hand":
        model.head.weight.data -= model.head.weight.grad
    else:
        optimizer.step()
    assert type(logits) is Deferred
    np.testing.assert_allclose(copied(logits), wanted, atol=1e-5)


def test_a_frozen_weight_that_has_changed_gives_an_error_and_no_wrong_value():
    model = memfit.fit(Language(), "1GiB", optimizer=[])
    model.head.requires_grad_(False)
    loss, logits = model(*batch())
    loss.backward()
    model.head.weight.data += 1
    with pytest.raises(RuntimeError, match="split=False"):
        logits.argmax(-1)


def test_whole_logits_over_the_budget_are_not_made_in_silence():
    model = memfit.fit(Language(), meter.reset_peak() + LOGITS_BYTES, optimizer=[])
    loss, logits = model(*batch())
    loss.backward()
    with pytest.warns(memfit.BudgetWarning, match="makes them whole"):
        logits.detach().numpy()


def test_a_step_that_would_not_fit_with_whole_logits_does_not_turn_plain():
    job, kinds = outside(IN_SLICES["gathered"])
    job.steps = 4
    with warnings.catch_warnings():
        warnings.simplefilter("error", memfit.BudgetWarning)
        job.check(lambda peak: 0.8 * peak)
    assert set(kinds[4:]) == {Deferred}


def test_split_false_returns_ordinary_logits():
    model = memfit.fit(Language(), "1GiB", optimizer=[], split=False)
    assert type(model(*batch())[1]) is torch.Tensor


def test_a_reference_pass_between_the_two_passes_keeps_the_budget():
    def loop(model, given):
        ids, labels = given
        own = model(ids)[1].log_softmax(-1).gather(2, labels[..., None])
        with torch.no_grad():
            reference = model(ids.flip(0))[1].log_softmax(-1).gather(2, labels[..., None])
        (loss := F.logsigmoid(own - reference).mean()).backward()
        return loss.detach()

    Job(Language, batch, loop, tolerance=2e-4).check(meter.reset_peak() + LOGITS_BYTES)
