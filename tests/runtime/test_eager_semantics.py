"""Programs whose meaning capture or recomputation could change. Each runs at its lowest peak."""

import random
import threading

import numpy as np
import pytest
import torch
import transformers
from support.models import WIDTH, Stack, rows
from support.training import copied
from support.verdicts import difference, train
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import memfit

BOTH_WAYS = pytest.mark.parametrize("capture", [True, False], ids=["captured", "fallback"])


def assert_as_plain(steps):
    plain, fitted = train(steps), train(steps, 0.0)
    assert len(fitted.seen) == len(plain.seen) > 0
    assert difference(fitted, plain, 1e-4) is None


def gradients(loss, *modules):
    loss.backward()
    weights = [p for module in modules for p in module.parameters()]
    seen = {f"grad {k}": copied(p.grad) for k, p in enumerate(weights)}
    for module in modules:
        module.zero_grad()
    return seen | {"loss": copied(loss)}


def layers(count=2):
    torch.manual_seed(count)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(count)))


def test_module_hooks_that_come_and_go():
    def steps(fit):
        model = layers()
        loss_of = fit(lambda x: model(x).square().mean())
        yield gradients(loss_of(*rows()), model)
        with model[0].register_forward_hook(lambda *call: call[2] + 1):
            yield gradients(loss_of(*rows()), model)
        yield gradients(loss_of(*rows()), model)

    assert_as_plain(steps)


def test_a_gradient_hook_reads_python_state_when_it_fires():
    def steps(fit):
        model, weight = layers(), [1.0]

        def loss_of(x):
            middle = model[0](x)
            middle.register_hook(lambda gradient: weight[0] * gradient)
            return model[1](middle).mean()

        fitted = fit(loss_of)
        for later in (3.0, -1.0):
            loss, weight[0] = fitted(*rows()), later
            yield gradients(loss, model)

    assert_as_plain(steps)


@pytest.mark.parametrize("way", ["hook", "retain_grad", "autograd.grad"])
@pytest.mark.parametrize("output", ["features", "logits"])
def test_an_output_lies_on_the_way_to_the_loss(way, output):
    def steps(fit):
        model, head = layers(), nn.Linear(WIDTH, 3 * WIDTH)

        def loss_of(x):
            logits = head(features := model(x))
            return logits.logsumexp(1).mean(), logits if output == "logits" else features

        fitted = fit(loss_of)
        for _ in range(2):
            (loss, own), found = fitted(*rows()), None
            if way == "hook":
                own.register_hook(lambda gradient: gradient.flip(0))
            elif way == "retain_grad":
                own.retain_grad()
            else:
                (found,) = torch.autograd.grad(loss, own, retain_graph=True)
            seen = gradients(loss, model, head)
            yield seen | {"own": copied(own.grad if way == "retain_grad" else found)}

    assert_as_plain(steps)


def test_pythons_and_numpys_generators_draw_as_in_eager():
    def steps(fit):
        model, own, numpys = layers(), random.Random(1), np.random.default_rng(2)
        random.seed(3), np.random.seed(4)

        def loss_of(x):
            shift = torch.tensor(numpys.normal(size=WIDTH) + np.random.rand(WIDTH)).float()
            return model(x * own.gauss(1, 1) + shift * random.random()).mean()

        fitted = fit(loss_of)
        for _ in range(3):
            next_draws = np.array([own.random(), random.random(), np.random.rand()])
            yield gradients(fitted(*rows()), model) | {"generator": next_draws}

    assert_as_plain(steps)


def lazy_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Dropout(0.3), nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d(), nn.Tanh())


def test_lazy_modules_are_initialised_as_in_eager():
    def steps(fit):
        model = lazy_model()
        fit(model, optimizer := torch.optim.Adam(model.parameters()))
        for _ in range(2):
            yield gradients(model(*rows())[0].sum(), model) | {"weight": copied(model[1].weight)}
        del optimizer

    assert_as_plain(steps)


def test_batch_norm_in_an_uncaptured_call_and_then_in_a_captured_one():
    def steps(fit):
        torch.manual_seed(0)
        model = fit(nn.Sequential(nn.LazyLinear(WIDTH), nn.BatchNorm1d(WIDTH)))
        yield gradients((model(*rows()) * model(*rows())).mean(), model)

    assert_as_plain(steps)


def test_a_refusal_leaves_lazy_modules_lazy():
    model = memfit.fit(lazy_model(), 1024, optimizer=[])
    x = torch.ones(1024, WIDTH)
    with pytest.raises(memfit.BudgetError) as caught:
        model(x)
    assert model[1].has_uninitialized_params()
    got = copied(memfit.fit(model, caught.value.min_bytes, optimizer=[])(x))
    assert np.allclose(got, copied(lazy_model()(x)), atol=1e-5)


@BOTH_WAYS
def test_weights_that_the_forward_pass_changes(capture):
    def steps(fit):
        model, table = layers(), nn.Embedding(20, WIDTH, max_norm=0.5)

        def loss_of(ids):
            model[1][0].weight.data.clamp_(-0.05, 0.05)
            return model(table(ids)).square().mean()

        fitted = fit(loss_of, capture=capture)
        for _ in range(2):
            seen = gradients(fitted(torch.randint(20, (512,))), model, table)
            yield seen | {"table": copied(table.weight), "weight": copied(model[1][0].weight)}

    assert_as_plain(steps)


def test_gemma_3n_which_clamps_a_weight_in_its_forward_pass():
    def steps(fit):
        torch.manual_seed(0)
        config = transformers.Gemma3nTextConfig(
            vocab_size=64,
            vocab_size_per_layer_input=64,
            hidden_size=16,
            hidden_size_per_layer_input=4,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=8,
            num_kv_shared_layers=0,
            laurel_rank=4,
            altup_num_inputs=2,
            altup_coef_clip=0.01,
            activation_sparsity_pattern=[0.0],
            use_cache=False,
        )
        model = fit(transformers.Gemma3nForCausalLM(config).train())
        for ids in torch.randint(64, (2, 2, 16)):
            yield gradients(model(input_ids=ids, labels=ids).loss, model)

    assert_as_plain(steps)


@BOTH_WAYS
def test_another_threads_draws_do_not_change_a_recomputed_mask(capture):
    weight, is_over = nn.Parameter(torch.ones(WIDTH)), threading.Event()

    def draw():
        while not is_over.wait(1e-4):
            torch.rand(3)

    def loss_of(x):
        return (x * weight * torch.randn_like(x) * torch.rand_like(x)).sum()

    fitted = memfit.fit(loss_of, 0.0, optimizer=[], capture=capture)
    thread = threading.Thread(target=draw)
    fitted(*rows()).backward()
    thread.start()
    try:
        for _ in range(30):
            weight.grad, loss = None, fitted(*rows())
            loss.backward()
            # The loss is linear in the weight, so the two are equal whatever was drawn.
            assert weight.grad.sum().item() == pytest.approx(loss.item(), abs=0.05)
    finally:
        is_over.set()
        thread.join()


@BOTH_WAYS
@pytest.mark.parametrize("changed", ["queue", "teacher", "input"])
def test_what_eager_has_not_saved_may_change_before_the_backward_pass(changed, capture):
    def steps(fit):
        student, teacher = layers(2), layers(3).requires_grad_(False)
        (queue,), (buffer,) = rows(count=384), rows()

        def loss_of(x):
            with torch.no_grad():
                keys = teacher(x)
            queries = student(x + 1)
            return (queries @ queue.clone().T).logsumexp(1).mean() - (queries * keys).mean()

        fitted = fit(loss_of, capture=capture)
        for _ in range(2):
            loss = fitted(buffer)
            tensor = {"queue": queue, "teacher": teacher[0][0].weight, "input": buffer}[changed]
            tensor.data.normal_()
            yield gradients(loss, student)

    assert_as_plain(steps)


def test_a_counter_and_an_annealed_number_stay_captured():
    class Annealed(Stack):
        calls, temperature = 0, 1.0

        def forward(self, x):
            self.calls += 1
            return super().forward(x / self.temperature)

    model = memfit.fit(Annealed(depth=2), 0.5, optimizer=[])
    for step in range(40):
        model.temperature = 0.99**step
        with torch.compiler.set_stance("default" if step < 4 else "fail_on_recompile"):
            model(*rows(count=64)).backward()
    assert model.calls == 40
    assert not any("fallback" in note for note in memfit.plan_of(model).notes)


def bad_batch(model):
    with pytest.raises(RuntimeError, match="shape"):
        model(torch.ones(5, WIDTH + 1))


def flops_counted(model):
    with FlopCounterMode(display=False) as counter:
        model(*rows()).backward()
    assert counter.get_total_flops()


def under_a_transform(model):
    (x,) = rows()
    with pytest.warns(memfit.BudgetWarning, match="torch.func"):
        found = torch.func.grad(model)(x)
    assert torch.allclose(found, torch.func.grad(model.forward.function)(x))


def with_a_transform_inside(model):
    plain = model.forward.function
    penalty = memfit.fit(lambda x: torch.func.grad(plain)(x).square().sum(), 0.5, optimizer=[])
    with pytest.raises(RuntimeError, match=r"memfit cannot fit .* torch\.func"):
        penalty(*rows())


def with_batched_gradients(model):
    weight = next(model.parameters())
    with pytest.raises(RuntimeError, match="is_grads_batched"):
        torch.autograd.grad(model(*rows()), weight, torch.ones(2), is_grads_batched=True)


def exported(model):
    (x,) = rows()
    assert torch.allclose(torch.export.export(model, (x,)).module()(x), model.forward.function(x))


def scripted(model):
    with pytest.raises(AttributeError, match=r"torch\.jit\.script .* memfit\.unfit"):
        torch.jit.script(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize(
    "use",
    [
        bad_batch,
        flops_counted,
        under_a_transform,
        with_a_transform_inside,
        with_batched_gradients,
        exported,
        scripted,
    ],
)
def test_a_model_is_still_captured_after(use):
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def forward(self, x):
            return self.layers(x).square().mean()

    model = memfit.fit(Small(), 0.3, optimizer=[])
    use(model)
    model(*rows()).backward()
    plan = memfit.plan_of(model)
    assert plan.recomputed or plan.split
    assert not any("fallback" in note for note in plan.notes)


def test_an_optimizer_that_calls_compiled_code():
    direction = torch.compile(lambda gradient: gradient.sign(), backend="aot_eager")

    class Signs(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * direction(parameter.grad)

    def steps(fit):
        model = layers(1)
        fit(model, optimizer := Signs(model.parameters(), {}))
        for _ in range(2):
            model(*rows())[0].sum().backward()
            optimizer.step()
            yield {"weight": copied(model[0][0].weight)}

    assert_as_plain(steps)


class Across(nn.Module):
    """Applies a layer to a transposed tensor, and drops some of the result."""

    def __init__(self, layer, order):
        super().__init__()
        self.first, self.layer, self.order = nn.Linear(8, 8), layer, order

    def forward(self, x):
        y = nn.functional.dropout(self.layer(self.first(x).permute(self.order)))
        return (y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("layer", "order"),
    [
        (lambda: nn.BatchNorm1d(8), (0, 2, 1)),
        (lambda: nn.BatchNorm1d(8).eval(), (1, 2, 0)),
        (lambda: nn.BatchNorm2d(8), (0, 3, 2, 1)),
        (lambda: nn.BatchNorm2d(8), (0, 3, 1, 2)),
        (lambda: nn.BatchNorm3d(8), (0, 4, 1, 2, 3)),
        (nn.LogSigmoid, (0, 2, 1)),
        (lambda: nn.Upsample(scale_factor=2.0), (1, 0, 2)),
    ],
    ids=["norm", "eval", "2d", "channels last", "3d channels last", "logsigmoid", "upsample"],
)
def test_dropout_after_a_kernel_that_packs_its_input(layer, order, device):
    def steps(fit):
        torch.manual_seed(0)
        model = Across(layer(), order).to(device)
        loss_of = fit(model)
        for length in (5, 7, 6):
            x = torch.randn(*[4] * (len(order) - 2), length, 8, device=device)
            yield gradients(loss_of(x), model)

    assert_as_plain(steps)
