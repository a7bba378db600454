"""Other people's kernels are operators of the graph, and pure ones are recomputed."""

import random

import pytest
import torch
from support.models import WIDTH, Stack, job
from torch import nn

import memfit


@torch.library.custom_op("memfit_tests::cube_into", mutates_args=("target",))
def cube_into(source: torch.Tensor, target: torch.Tensor) -> None:
    torch.pow(source, 3, out=target)


@torch.library.custom_op("memfit_tests::halve", mutates_args=("target",))
def halve(target: torch.Tensor) -> None:
    target.mul_(0.5)


@torch.library.custom_op("memfit_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor, in_python: bool) -> torch.Tensor:
    return x + (random.random() if in_python else torch.rand_like(x))


noisy.register_fake(lambda x, _: torch.empty_like(x))
noisy.register_autograd(lambda ctx, gradient: (gradient, None))


class HalfCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        cube_into(x, result := torch.empty_like(x))
        halve(result[:, : WIDTH // 2])
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, tangent):
        gradient = 3 * ctx.saved_tensors[0].square() * tangent
        halve(gradient[:, : WIDTH // 2])
        return gradient


def layers(between):
    return Stack(between, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), depth=12)


def recomputed(plan):
    return {name for row in plan.recomputed for name in row.operators}


def test_an_operator_that_writes_is_captured_and_recomputed():
    _, fitted = job(lambda: layers(HalfCube.apply)).check(lambda peak: 0.45 * peak)
    assert "memfit_tests::cube_into" in recomputed(fitted.plan)
    assert not any("fallback" in note for note in fitted.plan.notes)


@pytest.mark.parametrize("in_python", [False, True])
def test_an_operator_that_turns_out_to_be_random_draws_only_once(in_python):
    def make():
        random.seed(0)
        return layers(lambda x: noisy(x, in_python))

    _, fitted = job(make).check(lambda peak: 0.95 * peak)
    assert fitted.plan.recomputed
    assert "memfit_tests::noisy" not in recomputed(fitted.plan)


def fitted_on_gpu(between, shape):
    """Trains at the floor. Compiled kernels have no values on the emulator, so it checks none."""
    layer = lambda: nn.Sequential(nn.Linear(shape[-1], shape[-1]), nn.Tanh())  # noqa: E731
    model = memfit.fit(Stack(between, layer, depth=6).to("cuda", torch.bfloat16), 0.0, optimizer=[])
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        model(torch.randn(shape, device="cuda", dtype=torch.bfloat16)).backward()
    plan = memfit.plan_of(model)
    assert torch.cuda.max_memory_allocated() <= plan.budget_bytes
    assert not any("fallback" in note for note in plan.notes)
    return plan


@pytest.mark.cuda
def test_a_triton_kernel_is_one_operator(sizes_only):
    from support.triton_kernels import Doubled

    assert "doubled" in recomputed(fitted_on_gpu(Doubled.apply, (2**15, 256)))


@pytest.mark.cuda
def test_flex_attention_stays_compiled(sizes_only):
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention)

    def attend(x):
        heads = x.unflatten(-1, (4, 64)).transpose(1, 2)
        return compiled(heads, heads, heads).transpose(1, 2).flatten(2)

    before = torch.cuda.memory_allocated()
    plan = fitted_on_gpu(attend, (2, 8192, 256))
    assert "flex_attention" in recomputed(plan)
    assert plan.budget_bytes - before < 2 * 4 * 8192**2  # Less than the scores of one layer.
