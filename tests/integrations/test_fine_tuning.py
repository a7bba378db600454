"""TRL's trainers with their defaults, a LoRA script for Diffusers, and GPT-2's own loss."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import meter
from support.training import Job, share_of_plain

from memfit.integrations.transformers import MemfitCallback

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*pin_memory.*")]
WORDS = 200


def tokenizer():
    model = tokenizers.models.WordLevel({f"t{number}": number for number in range(WORDS)}, "t2")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="t0", eos_token="t1"
    )


def text(words):
    return "".join(f"t{number} " for number in torch.randint(3, WORDS, (words,)).tolist())


def arbitrary(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


KINDS = {
    "SFT": (lambda row: {"text": text(40 + row)}, {}, {}),
    "DPO": (
        lambda row: {"prompt": text(8), "chosen": text(16), "rejected": text(10 + row)},
        {},
        {},
    ),
    "GRPO": (
        lambda row: {"prompt": text(30 + row)},
        {"num_generations": 2, "max_completion_length": 6},
        {"reward_funcs": arbitrary},
    ),
}


def train(kind, folder, budget=None):
    """Gives the figures that the trainer logs, the peak of its training steps, and the plan."""
    import datasets
    import peft
    import trl

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 2**14, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    row, settings, parts = KINDS[kind]
    settings = settings | {"max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    callbacks = [MemfitCallback(budget)] if budget else []
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_list([row(number) for number in range(8)]),
        processing_class=tokenizer(),
        callbacks=callbacks,
        **parts,
    )
    meter.reset_peak()
    trainer.train()
    logged = [own for own in trainer.state.log_history if "grad_norm" in own]
    figures = [own[key] for own in logged for key in ("loss", "grad_norm")]
    return figures, meter.counters.peak, callbacks and callbacks[0].plan


@pytest.mark.parametrize(("kind", "share"), [("SFT", 0.6), ("DPO", 0.6), ("GRPO", 0.85)])
def test_a_trainer_of_trl_fits_below_its_own_checkpointing(kind, share, tmp_path):
    wanted, plain_bytes, _ = train(kind, tmp_path)
    got, peak_bytes, plan = train(kind, tmp_path, budget := int(share * plain_bytes))
    assert got == pytest.approx(wanted, rel=1e-3, abs=1e-6)
    assert any(wanted[1::2])
    assert peak_bytes <= budget
    assert any("taken over" in note for note in plan.notes)


def unet_with_lora():
    import diffusers
    import peft

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    ).requires_grad_(False)
    targets = ["to_k", "to_q", "to_v", "to_out.0"]
    unet.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    unet.enable_gradient_checkpointing()
    return unet.train()


def test_lora_for_a_diffusion_model_with_its_checkpointing_on():
    def loop(unet, batch):
        (loss := torch.nn.functional.mse_loss(unet(*batch).sample, batch[0])).backward()
        return loss.detach()

    def batch(step):
        return torch.randn(8, 4, 24, 24), torch.randint(1000, (8,)), torch.randn(8, 12, 16)

    _, fitted = Job(unet_with_lora, batch, loop, steps=2, tolerance=1e-3).check(
        lambda peak: 0.8 * peak
    )
    assert any("taken over" in note for note in fitted.plan.notes)


def test_run_fits_a_script_that_uses_trl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted, plain_bytes, _ = train("SFT", tmp_path)
    script = "import json, test_fine_tuning as t; print(json.dumps(t.train('SFT', 'out')[0]))"
    Path("train.py").write_text(script)
    budget = f"{int(0.6 * plain_bytes)}B"
    command = [sys.executable, "-m", "memfit", "run", "--budget", budget, "train.py"]
    path = os.pathsep.join([*map(str, Path(__file__).parents[:2]), *sys.path])
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert "the budget held" in done.stderr, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(wanted, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("family", ["GPT2", "Gemma2"])
def test_a_stock_models_logits_take_no_memory(family):
    def make():
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        if family == "Gemma2":
            sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
        config = getattr(transformers, f"{family}Config")(vocab_size=6000, use_cache=False, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config)

    def loop(model, batch):
        output = model(input_ids=batch[0], labels=batch[0])
        output.loss.backward()
        return torch.stack([output.loss.detach(), output.logits.detach().amax(-1).mean()])

    job = Job(make, lambda step: (torch.randint(6000, (2, 250 - step)),), loop, tolerance=2e-4)
    assert share_of_plain(*job.check(lambda peak: 0.25 * peak)) <= 0.25
