"""Quantised weights under LoRA, and optimizers with state of their own kind."""

import pytest
import torch
from support import meter
from support.models import WIDTH, Stack, rows
from support.training import Job
from torch import nn

import memfit
from memfit.training.optimizer_memory import Optimizers

pytestmark = pytest.mark.integration
SIDE = 8 * WIDTH


def four_bit(old):
    import bitsandbytes as bnb

    new = bnb.nn.Linear4bit(old.in_features, old.out_features, quant_type="nf4")
    new.load_state_dict(old.state_dict())
    return new.to("cpu")


def eight_bit(old):
    import bitsandbytes as bnb

    new = bnb.nn.Linear8bitLt(old.in_features, old.out_features, has_fp16_weights=False)
    new.load_state_dict(old.state_dict())
    return new.to("cpu")


def torchao_int8(old):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(old, Int8WeightOnlyConfig())
    return old


def torchao_nf4(old):
    from torchao.quantization import to_nf4

    old.weight = nn.Parameter(to_nf4(old.weight.detach(), 64, 16), requires_grad=False)
    return old


def with_lora(quantise):
    import peft

    def block():
        return nn.Sequential(
            quantise(nn.Linear(WIDTH, SIDE)), nn.GELU(), quantise(nn.Linear(SIDE, WIDTH))
        )

    model = Stack(block=block, depth=4)
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = quantise is four_bit, quantise is eight_bit
    config = peft.LoraConfig(target_modules=r"blocks\.\d\.[02]", r=4)
    config.init_lora_weights = False
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize("quantise", [four_bit, eight_bit, torchao_int8, torchao_nf4])
def test_lora_on_quantised_weights_is_captured_and_recomputed(quantise):
    _, fitted = Job(lambda: with_lora(quantise), rows, tolerance=1e-4).check(
        lambda peak: 0.5 * peak
    )
    assert fitted.plan.recomputed
    assert not any("was not captured" in note for note in fitted.plan.notes), fitted.plan


@pytest.mark.parametrize("quantise", [four_bit, eight_bit, torchao_int8, torchao_nf4])
def test_a_refusal_counts_packed_weights_with_their_scales(quantise):
    quantise(nn.Linear(WIDTH, SIDE))  # A library's own tables are no part of a model.
    before = meter.reset_peak()
    model = quantise(nn.Linear(1024, 1024))
    real_bytes = meter.reset_peak() - before
    with pytest.raises(memfit.BudgetError, match="parameters and buffers") as caught:
        memfit.fit(model, 1024, optimizer=[])(torch.ones(4, 1024, requires_grad=True))
    row = next(line for line in str(caught.value).splitlines() if "parameters and" in line)
    assert memfit.sizes.parse_size("".join(row.split()[:2])) == pytest.approx(real_bytes, rel=0.03)


@pytest.mark.parametrize("kind", ["AdamW8bit", "Lion8bit", "Muon"])
def test_an_optimizers_state_is_known_before_its_first_step(kind):
    import bitsandbytes as bnb

    kind = getattr(bnb.optim, kind, torch.optim.Muon)

    def stepped():
        weights = [nn.Parameter(torch.randn(512, 1024)) for _ in range(3)]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        return kind(weights, lr=1e-3)

    stepped().step()
    optimizer = stepped()
    needs = Optimizers([optimizer], False).needs(torch.device("cpu"))
    before = meter.reset_peak()
    optimizer.step()
    peak_bytes = meter.counters.peak - before
    assert not needs.is_estimate
    assert needs.missing_bytes == pytest.approx(meter.reset_peak() - before, rel=0.01)
    assert kind is not torch.optim.Muon or peak_bytes <= needs.state_bytes + needs.workspace_bytes
