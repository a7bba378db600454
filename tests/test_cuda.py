"""The CUDA path, judged by the caching allocator's own peak."""

import gc

import pytest
import torch
from support.models import Stack, graph_break
from support.training import assert_same, copied, state_of
from torch import nn

import memfit

pytestmark = pytest.mark.cuda


class Reduced(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


def transformer():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6))
    return Reduced(*layers)


def convolutions():
    def stage():
        return nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)

    return Reduced(*(layer for _ in range(10) for layer in stage()))


class Classifier(nn.Linear):
    """Its scores make the peak, so only slices lower it."""

    def forward(self, x):
        labels = torch.arange(len(x), device=x.device) % self.out_features
        return nn.functional.cross_entropy(super().forward(x).float(), labels)


MODELS = {
    "blocks": (Stack, (2**18, 32)),
    "graph breaks": (lambda: Stack(graph_break), (2**18, 32)),
    "transformer": (transformer, (64, 512, 256)),
    "convolutions": (convolutions, (32, 32, 128, 128)),
    "logits": (lambda: Classifier(256, 50_257), (8191, 256)),
}


def train(name, budget=None, autocast=False, **options):
    make, shape = MODELS[name]
    gc.collect()
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    model, x = make().cuda(), torch.randn(shape, device="cuda")
    optimizer, states = torch.optim.AdamW(model.parameters(), lr=0.0), []
    if budget is not None:
        memfit.fit(model, budget, optimizer=optimizer, **options)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(x)
        loss.backward()
        generator = torch.cuda.get_rng_state().numpy().copy()
        states.append(state_of(model) | {"loss": copied(loss), "generator": generator})
        optimizer.step()
        optimizer.zero_grad()
    return states, torch.cuda.max_memory_allocated()


def check(name, autocast=False, tolerance=1e-3, **options):
    plain, plain_bytes = train(name, autocast=autocast)
    with pytest.raises(memfit.BudgetError) as caught:
        train(name, 1024, autocast, **options)
    min_bytes = caught.value.min_bytes
    del caught
    fitted, peak_bytes = train(name, min_bytes, autocast, **options)
    assert peak_bytes <= min_bytes < plain_bytes
    for got, want in zip(fitted, plain, strict=True):
        assert_same(got, want, tolerance)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", MODELS)
def test_the_floor_holds_and_training_is_unchanged(name, backend):
    check(name, tolerance=1e-3 if backend == "eager" else 2e-2, backend=backend)


def test_autocast():
    check("transformer", autocast=True, tolerance=2e-2)


def test_the_fallback():
    check("transformer", capture=False)


def test_stepping_in_the_backward_pass():
    def weights(budget):
        torch.manual_seed(0)
        torch.cuda.reset_peak_memory_stats()
        model = Reduced(*(nn.Linear(4096, 4096) for _ in range(16))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if budget:
            memfit.fit(model, budget, optimizer=optimizer, step_in_backward=True)
        for _ in range(3):
            model(torch.randn(64, 4096, device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: copied(it) for name, it in model.named_parameters()}

    plain, budget = weights(None), int(0.75 * torch.cuda.max_memory_allocated())
    gc.collect()
    assert_same(weights(budget), plain, 1e-4)
    assert torch.cuda.max_memory_allocated() <= budget


def test_measured_costs():
    check("transformer", costs="measure")


def test_auto_respects_the_share_of_the_device_that_the_process_may_use():
    _, plain_bytes = train("transformer")
    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.7 * plain_bytes / total_bytes)
    try:
        assert train("transformer", "auto")[1] < 0.7 * plain_bytes
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
