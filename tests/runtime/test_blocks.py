"""A model that repeats a block is captured block by block, and trains as it does in eager code."""

import inspect

import pytest
import torch
import transformers
from support import meter
from support.models import WIDTH, Block, Stack, job, rows
from support.training import Job
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit
from memfit._torch import capture
from memfit.training.blocks import stacks_in

DEPTH = 14


def is_by_block(plan):
    return any("block by block" in note for note in plan.notes)


@pytest.fixture
def traces(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMFIT_CACHE_DIR", str(tmp_path))
    found, trace = [], capture.trace_joint
    monkeypatch.setattr(capture, "trace_joint", lambda *args: found.append(1) or trace(*args))
    return found


class Outer(nn.Module):
    """A stem and a head around the module that calls the blocks."""

    def __init__(self, body=None):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
        self.body = body or nn.Sequential(*(Block() for _ in range(DEPTH)))

    def forward(self, x):
        return self.head(self.body(self.stem(x))).square().mean()


def test_blocks_are_found_by_their_structure():
    def found(*blocks):
        return [len([*stack.blocks]) for stack in stacks_in([Outer(nn.Sequential(*blocks))])]

    def unnamed(width):
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))

    assert found(*map(unnamed, [4] * 9)) == [9]
    assert found(*map(unnamed, [4, 5] * 6)) == [12]
    assert found(*map(unnamed, range(4, 20))) == found(*map(unnamed, [4] * 3)) == []


@pytest.mark.parametrize(("make", "most"), [(Outer, 3), (lambda: Stack(depth=DEPTH), 2)])
def test_equal_blocks_are_traced_once(make, most, traces):
    _, fitted = job(make).check(lambda peak: 0.5 * peak)
    assert is_by_block(fitted.plan)
    assert len(traces) <= most


def test_a_budget_with_no_room_for_every_blocks_input_has_the_model_captured_whole():
    _, fitted = job(Outer, steps=2, tolerance=1e-4).check(lambda peak: 0.14 * peak)
    assert not is_by_block(fitted.plan)
    assert max(fitted.peaks) - meter.reset_peak() < (DEPTH + 12) * rows()[0].nbytes


def test_a_longer_batch_is_captured_whole_if_a_hand_written_loss_then_needs_the_room():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square().mean()

        @staticmethod
        def backward(ctx, tangent):
            (x,) = ctx.saved_tensors
            return x.repeat(40, 1)[: len(x)] * (2 * tangent / x.numel())

    class WithLoss(Stack):
        def forward(self, x):
            return torch.compiler.disable(Loss.apply)(self.features(x))

    def batch(step):
        return rows(count=4096 if step else 3072)

    model, input_bytes = WithLoss(depth=DEPTH), batch(1)[0].nbytes
    budget = meter.reset_peak() + 52 * input_bytes
    memfit.fit(model, budget, optimizer=[])
    for step in range(3):
        with meter.limit(budget):
            model(*batch(step)).backward()
        assert is_by_block(memfit.plan_of(model)) == (step == 0)


def test_a_block_that_differs_in_python_alone_gets_a_graph_of_its_own():
    def make():
        model = Outer()
        model.body[3].drop.p = 0.5
        model.body[5].eval()
        model.body[7].up.register_forward_hook(lambda *call: call[2] * 2)
        model.body[9].register_forward_pre_hook(lambda _, args: args[0].flip(0))
        return model

    assert is_by_block(job(make, steps=2).check(lambda peak: 0.5 * peak)[1].plan)


def test_a_block_under_the_programs_own_checkpoint_runs_as_it_is():
    class Checkpointed(Stack):
        def forward(self, x):
            for number, block in enumerate(self.blocks):
                x = checkpoint(block, x, use_reentrant=number == 4) if number % 4 == 0 else block(x)
            return x.square().mean()

    _, fitted = job(lambda: Checkpointed(depth=DEPTH), steps=2).check(lambda peak: 0.7 * peak)
    assert is_by_block(fitted.plan)


def test_blocks_that_are_called_past_their_container_are_not_traced_again(traces, recwarn):
    class Iterating(Outer):
        def forward(self, x):
            for block in self.body:
                x = block(x)
            return self.head(x).square().mean()

    _, fitted = job(lambda: nn.Sequential(Iterating()), steps=5).check(lambda peak: 0.5 * peak)
    assert is_by_block(fitted.plan)
    assert len(traces) <= 3
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_a_model_that_stores_an_activation_is_freed():
    live_bytes, model = meter.reset_peak(), Outer()
    model.body[2].register_forward_hook(lambda block, _, output: setattr(block, "seen", output))
    memfit.fit(model, "auto", optimizer=[])(*rows()).backward()
    assert is_by_block(memfit.plan_of(model))
    del model
    torch.compiler.reset()
    assert meter.reset_peak() == live_bytes


def test_the_modules_are_as_they_were_after_a_call_that_fails():
    model, seen = Outer(), []

    def fail(block, _):
        seen.append(list(inspect.signature(block.forward).parameters))
        raise KeyError("a bad batch")

    model.body[2].register_forward_pre_hook(fail)
    with pytest.raises(KeyError, match="a bad batch"):
        memfit.fit(model, "auto", optimizer=[])(*rows())
    assert seen == [["x"]]
    assert [name for name, own in model.named_modules() if "forward" in vars(own)] == [""]


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_stock_language_model_on_padded_batches_is_traced_once(use_cache, traces, monkeypatch):
    monkeypatch.setattr("memfit.training.blocks._LEAST_MODULES", 0)
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=4, vocab_size=256, use_cache=use_cache, **sizes
    )

    def batch(step):
        ids = torch.randint(256, (4, 128 - 5 * step))
        return ids, (torch.arange(ids.shape[1]) < torch.tensor([[128], [90], [70], [99]])).long()

    def loop(model, batch):
        loss = model(input_ids=batch[0], attention_mask=batch[1], labels=batch[0]).loss
        loss.backward()
        return loss.detach()

    llama = Job(lambda: transformers.LlamaForCausalLM(config), batch, loop, steps=3)
    _, fitted = llama.check(lambda peak: 0.6 * peak)
    assert is_by_block(fitted.plan)
    assert any("a larger batch's" in note for note in fitted.plan.notes)
    # The embedding, a layer, the last norm and the head.
    assert len(traces) == 4
