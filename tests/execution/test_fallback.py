"""Code that cannot be captured still keeps the budget, and the plan says so."""

import pytest
import torch
from support.models import WIDTH, Block, Stack, graph_break, job, rows
from support.training import share_of_plain
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(64, -1, WIDTH))[0].reshape(x.shape)


class Uncompiled(Block):
    forward = torch.compiler.disable(Block.forward)


class Checkpointed(Block):
    def forward(self, x):
        return x + checkpoint(lambda y: self.down(self.up(y).tanh()), x, use_reentrant=False)


def torch_nn_block():
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Dropout(), nn.Linear(128, WIDTH))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stack(block=lambda: Recurrent(nn.LSTM), depth=12),
        lambda: Stack(block=Uncompiled, depth=12),
        lambda: Stack(graph_break, torch_nn_block, depth=12),
    ],
    ids=["lstm", "disabled", "skipped frames"],
)
def test_uncaptured_code_is_recomputed(make):
    _, fitted = job(make).check(lambda peak: 0.6 * peak)
    assert "fallback" in str(fitted.plan)
    assert fitted.plan.overhead > 0
    assert fitted.plan.peak_bytes >= fitted.peaks[-1]
    assert share_of_plain(*job(make).check()) < 0.9


def test_capture_can_be_switched_off():
    plain, fitted = job(lambda: Stack(depth=12)).check(capture=False)
    assert share_of_plain(plain, fitted) < 0.5


def test_with_room_nothing_is_recomputed_after_the_first_step():
    _, fitted = job(lambda: Stack(block=Uncompiled)).check(lambda peak: 2 * peak)
    assert fitted.plan.overhead == 0


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x / x.abs().max().item(),
        lambda x: x.relu() if x[0, 0] > 0 else x.tanh(),
        lambda x: x + x[x[:, 0] > 0].mean(0),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["item", "branch", "mask", "cond"],
)
def test_code_that_depends_on_data(between):
    depending = job(lambda: Stack(between), steps=4)
    assert depending.refusal().is_estimate
    depending.check()
    depending.check(lambda peak: 0.75 * peak)


def changed_through_views(x):
    y = x * 2
    y[:, 1::2].mul_(0.5).add_(y[:, ::2].detach().clone())
    return y


def into_a_given_tensor(x):
    scale = torch.empty_like(x, requires_grad=False)
    return x * torch.add(x.detach().cos(), x.detach().sin(), alpha=0.5, out=scale)


@pytest.mark.parametrize(
    "between",
    [
        changed_through_views,
        into_a_given_tensor,
        lambda x: torch.cat([part.sin() for part in (x + 1).chunk(4, 1)][::-1], 1),
        lambda x: x * ((x.detach() + 1).view(torch.int32) % 3).float(),
        lambda x: (x + 1)[:, torch.arange(WIDTH).flip(0)].t().contiguous().t().tanh(),
    ],
    ids=["in place", "out", "lists", "another dtype", "indices and strides"],
)
def test_a_replay_reads_its_arguments_as_the_forward_pass_did(between):
    plain, fitted = job(lambda: Stack(between, depth=8)).check(0.0, capture=False)
    assert share_of_plain(plain, fitted) < 0.7


def test_the_users_own_checkpoints():
    job(lambda: Stack(block=Checkpointed)).check()
    job(lambda: Stack(graph_break, Checkpointed)).check(0.0)


class FilledUnseen(torch.autograd.Function):
    """As a Triton kernel does, this writes into a tensor behind the dispatcher's back."""

    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        write_unseen(result, x.tanh())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def write_unseen(target, source):
    import ctypes

    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def scaled_by(allocate, write):
    def between(x):
        scale = allocate(x.shape)
        write(scale, x.detach().sigmoid())
        return x * scale

    return between


@pytest.mark.parametrize(
    "between",
    [
        FilledUnseen.apply,
        scaled_by(torch.empty, write_unseen),
        scaled_by(torch.zeros, lambda target, source: target.numpy().__iadd__(source.numpy())),
    ],
    ids=["function", "empty", "numpy"],
)
def test_memory_that_is_written_unseen_is_kept_and_not_replayed(between):
    job(lambda: Stack(between, depth=3)).check(0.0, capture=False)


def test_a_replay_that_differs_is_an_error_and_no_wrong_gradient():
    model = Stack(scaled_by(torch.zeros, write_unseen), depth=2)
    memfit.fit(model, 0.0, optimizer=[], capture=False)
    with pytest.raises(RuntimeError, match="without PyTorch's knowledge"):
        model(*rows()).backward()


def test_a_residual_stream_that_is_updated_in_place():
    class Branch(Block):
        def forward(self, x):
            return self.down(self.up(x * 0.5).tanh())

    class Model(Stack):
        def forward(self, x):
            x = x.clone()
            for block in self.blocks:
                x += graph_break(block(x))
            return x.square().mean()

    job(lambda: Model(block=Branch)).check()
    job(lambda: Model(block=Branch)).check(capture=False)
