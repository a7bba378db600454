"""A budget that cannot be met: what the error says, and that it leaves no trace."""

import re

import pytest
import torch
from support import meter
from support.models import WIDTH, Stack, graph_break, job, rows
from support.training import assert_same, state_of
from torch import nn

import memfit


def refused(model, budget_above_live, limit_above_live=None, **options):
    """Runs a step that must be refused, and checks that the model is as it was."""
    optimizer, batch = torch.optim.SGD(model.parameters()), rows()
    model.blocks[-1].up.weight.grad = torch.ones_like(model.blocks[-1].up.weight)
    before, live = state_of(model), meter.reset_peak()
    memfit.fit(model, max(live + budget_above_live, 2), optimizer=optimizer, **options)
    limit = 2**62 if limit_above_live is None else live + limit_above_live
    with meter.limit(limit), pytest.raises(memfit.BudgetError) as caught:
        model(*batch).backward()
    used_bytes = meter.counters.peak - live
    assert_same(state_of(model), before, 0)
    caught.value.__traceback__ = caught.value.__context__ = None
    return caught.value, used_bytes


@pytest.mark.parametrize("between", [None, graph_break])
def test_a_hopeless_budget_is_refused_before_anything_runs(between):
    error, used_bytes = refused(Stack(between), -(2**40))
    assert used_bytes < 32 * 1024
    assert f"min_bytes={error.min_bytes}" in str(error)


def test_the_error_names_the_operator_that_makes_the_floor():
    model = Stack()
    model.blocks[2].up, model.blocks[2].down = nn.Linear(32, 2048), nn.Linear(2048, 32)
    assert "slices of operators in blocks.*" in str(refused(model, 2**20, 2**20)[0])
    error, _ = refused(model, 2**20, 2**20, split=False)
    assert re.search(r"16.\d MiB  the operator \w+ in blocks\.\*", str(error))


def test_the_error_names_the_optimizer_where_that_makes_the_floor():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with pytest.raises(memfit.BudgetError) as caught:
        memfit.fit(model, "10MiB", optimizer=optimizer)(torch.ones(1, 512))
    assert "8.0 MiB  optimizer state" in str(caught.value)
    assert "4.0 MiB  the optimizer's step" in str(caught.value)


def test_min_bytes_is_an_estimate_until_the_operators_have_been_measured():
    tall = job(batch=lambda _: rows(count=1111))
    assert tall.refusal().is_estimate
    tall.run(0.0)
    error = tall.refusal()
    assert not error.is_estimate
    tall.check(error.min_bytes)


def read_a_value(x):
    return x / x.max().item()


@pytest.mark.parametrize(
    ("between", "room", "is_estimate"),
    [
        (graph_break, 2**19, True),  # It is stopped early, and the rest is a dry run.
        (graph_break, 3 * 2**19, False),  # Its whole forward pass runs.
        (read_a_value, 2**19, True),
        (read_a_value, 3 * 2**19, True),  # Uncaptured operators are never tried.
    ],
)
def test_a_step_that_is_stopped_midway_is_rolled_back(between, room, is_estimate):
    model = Stack(between)
    error, _ = refused(model, room, room)
    assert error.is_estimate == is_estimate
    with meter.limit(error.min_bytes):
        memfit.fit(model, error.min_bytes, optimizer=[])(*rows()).backward()


@torch.library.custom_op("memfit_tests::hoarding", mutates_args=())
def hoarding(x: torch.Tensor, now_bytes: int, backward_bytes: int) -> torch.Tensor:
    return x + torch.zeros(now_bytes + 1, dtype=torch.uint8)[0]


hoarding.register_fake(lambda x, *_: torch.empty_like(x))
hoarding.register_autograd(
    lambda ctx, gradient: (hoarding(gradient, ctx.nbytes, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "nbytes", inputs[2]),
)


# The sizes differ, or the second case would know the call from the first one's measurement.
@pytest.mark.parametrize("hoards", [(2**23, 0), (0, 9 * 2**20)], ids=["forward", "backward"])
def test_running_out_in_the_first_step_becomes_the_error(hoards):
    model = Stack()
    model.blocks[2].register_forward_hook(lambda *call: hoarding(call[2], *hoards))
    error, _ = refused(model, 2**22, 2**22)
    assert error.is_estimate
    assert "ran out of memory" in str(error)
    assert "estimate that errs high" in str(error)
    with meter.limit(error.min_bytes):
        memfit.fit(model, error.min_bytes, optimizer=[])
        for _ in range(3):
            model(*rows()).backward()


def test_a_device_that_is_already_full():
    model = Stack()
    error, _ = refused(model, 0, 0)
    with meter.limit(error.min_bytes):
        memfit.fit(model, error.min_bytes, optimizer=[])(*rows()).backward()


def test_code_that_cannot_run_on_fakes_gets_an_estimate_that_works():
    def routed(x):
        counts = (x[:, 0] > 0).long().bincount(minlength=2).tolist()
        return torch.cat([part.tanh() for part in x.split(counts)])

    routing = job(lambda: Stack(routed))
    error = routing.refusal()
    assert error.is_estimate
    assert "extrapolated" in str(error)
    routing.check(error.min_bytes)


def test_a_dry_run_leaves_no_fake_tensor_on_the_model():
    class Caching(Stack):
        def forward(self, x):
            self.cache = graph_break(x * 2)
            self.history.append(self.cache)
            return super().forward(x)

    model = Caching()
    model.history = []
    refused(model, -(2**40))
    assert not hasattr(model, "cache")
    assert model.history == []


def test_running_out_at_a_greater_length_says_that_accumulated_gradients_have_changed():
    model = Stack()

    def hoard(module, args, output):
        return hoarding(output, 0, 2**24 if len(output) == 1100 else 0)

    model.blocks[2].register_forward_hook(hoard)
    memfit.fit(model, (live := meter.reset_peak()) + 2**23, optimizer=[])
    with meter.limit(live + 2**23):
        model(*rows()).backward()
        with pytest.raises(memfit.BudgetError, match=r"added to 18 accumulated .* zero_grad"):
            model(*rows(count=1100)).backward()


def test_a_refusal_names_the_graph_breaks_that_raise_the_floor():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = self.up(x).tanh()
            torch._dynamo.graph_break()
            return x.sin()

    error, _ = refused(Stack(block=Broken, depth=12), 12 * rows()[0].nbytes)
    assert re.search(r"many graphs:\n  graph break at .*test_refusal\.py:\d+", str(error))
