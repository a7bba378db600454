"""Loops and models as people write them, each under a real limit and against the plain run."""

import io
import random

import peft
import pytest
import torch
import transformers
from support import meter
from support.models import WIDTH, Block, Stack, graph_break, job, rows
from support.training import Job, assert_same, share_of_plain, state_of
from torch import nn

import memfit
from memfit._torch import capture, dynamo
from memfit.planner import frontier

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}


def tokens(step):
    return (torch.randint(64, (8, 96)),)


def language_loop(model, batch):
    loss = model(input_ids=batch[0], labels=batch[0]).loss
    loss.backward()
    return loss.detach()


def test_a_scaled_loss_that_is_unscaled_and_clipped():
    def loop(model, batch):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        return loss.detach()

    job(loop=loop, tolerance=1e-2).check(lambda peak: 0.7 * peak)


def test_lora_through_peft_with_a_key_value_cache():
    def make():
        config = transformers.LlamaConfig(num_hidden_layers=3, use_cache=True, **SMALL)
        lora = peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False
        )
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

    Job(make, tokens, language_loop).check(lambda peak: 0.65 * peak)


def test_two_models_and_two_optimizers_in_one_step():
    def train(budget):
        torch.manual_seed(0)
        maker, judge = Stack(depth=3), Stack(depth=3)
        maker.forward = maker.features
        optimizers = [torch.optim.Adam(it.parameters(), 1e-4, eps=1e-3) for it in (maker, judge)]
        meter.reset_peak()
        with meter.limit(budget or 2**62):
            for model in (maker, judge) if budget else ():
                memfit.fit(model, budget, optimizer=optimizers[model is judge])
            for _ in range(3):
                made = maker(*rows())
                optimizers[1].zero_grad()
                (judge(made.detach()) - judge(*rows())).backward()
                optimizers[1].step()
                optimizers[0].zero_grad()
                judge(made).backward()
                optimizers[0].step()
                del made
        return state_of(nn.ModuleList([maker, judge])), meter.counters.peak

    wanted, plain_bytes = train(None)
    assert_same(train(int(0.5 * plain_bytes))[0], wanted, 1e-4)


def test_a_run_that_is_saved_and_resumed_goes_on_as_one_that_is_not():
    def start(budget):
        model = Stack(depth=3)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-3)
        return memfit.fit(model, budget, optimizer=optimizer) if budget else model, optimizer

    def steps(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(*rows()).backward()
            optimizer.step()

    torch.manual_seed(0)
    meter.reset_peak()
    run = start(None)
    steps(*run), steps(*run)
    wanted, budget, saved = state_of(run[0]), int(0.65 * meter.counters.peak), io.BytesIO()
    torch.manual_seed(0)
    with meter.limit(budget):
        run = start(budget)
        steps(*run)
        torch.save([*(it.state_dict() for it in run), torch.get_rng_state()], saved)
        run = start(budget)
        *states, generator = torch.load(io.BytesIO(saved.getvalue()))
        for owner in run:
            owner.load_state_dict(states.pop(0))
        torch.set_rng_state(generator)
        steps(*run)
    assert_same(state_of(run[0]), wanted, 1e-4)


@pytest.mark.parametrize("between", [None, graph_break])
def test_fifty_lengths_take_a_few_compiles_and_a_few_searches(between, monkeypatch):
    counts = random.Random(0).sample(range(600, 1000), 50)
    counts[37] = 1024
    searches, search = [], frontier.search
    monkeypatch.setattr(frontier, "search", lambda *args: searches.append(1) or search(*args))
    compiles, trace = [], capture.trace_joint
    monkeypatch.setattr(capture, "trace_joint", lambda *args: compiles.append(1) or trace(*args))

    class Halves(Stack):
        def forward(self, x):
            x = self.features(x)
            return (between(x) if between else x).square().mean()

    varying = Job(
        lambda: Halves(depth=3), lambda step: rows(count=counts[step]), steps=50, tolerance=1e-4
    )
    plain, fitted = varying.check(lambda peak: 0.6 * peak)
    assert plain.peaks.index(max(plain.peaks)) == 37
    assert len(compiles) <= (4 if between else 2)
    assert len(searches) <= 12
    # Each of these shapes is new, and still the room is used.
    assert min(fitted.peaks[40:]) > 0.7 * fitted.budgets[0]


def test_past_the_recompile_limit_the_budget_holds_and_the_plan_says_so(monkeypatch):
    monkeypatch.setattr(dynamo, "_MOST_COMPILES", 1)

    class Moody(Stack):
        def forward(self, x, mood):
            return super().forward(x) * len(mood)

    moody = Job(lambda: Moody(depth=6), lambda step: (*rows(), "abcd"[: step + 1]), steps=4)
    with pytest.warns(UserWarning, match="recompile limit"):
        _, fitted = moody.check(lambda peak: 0.7 * peak)
    assert any("fallback" in note or "spans" in note for note in fitted.plan.notes)


def test_batches_that_are_views_of_changing_length_stay_captured():
    views = job(lambda: Stack(depth=2), batch=lambda step: (rows(count=900 + step)[0][step:-9],))
    assert not any("captured" in note for note in views.check(0.5)[1].plan.notes)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(chosen == number)
            if len(own) > 1:
                out = out.index_add(0, own, expert(x[own]) * weights[own, None])
        return out


def test_routing_among_experts():
    plain, fitted = job(lambda: Stack(block=Experts, depth=4)).check(lambda peak: 0.7 * peak)
    assert share_of_plain(plain, fitted) <= 0.7


def test_a_custom_autograd_function():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.saved_tensors[0].abs() < 1)

    job(lambda: Stack(Clipped.apply, depth=4)).check(lambda peak: 0.6 * peak)


def test_inductor_compiles_two_sizes_of_image_and_says_that_it_leaves_the_rest():
    small = Job(
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.Conv2d(4, 4, 1, bias=False)),
        lambda step: (torch.randn(8 + step // 3, 4, 3, 3),),
        lambda model, batch: model(*batch).sum().backward(),
        steps=12,
    )
    with pytest.warns(UserWarning, match="has compiled 2 shapes") as caught:
        _, fitted = small.check(lambda peak: 4 * peak + 2**20, backend="inductor")
    assert sum("has compiled" in str(it.message) for it in caught) == 1
    assert "this shape runs on PyTorch's own kernels" in str(fitted.plan)
