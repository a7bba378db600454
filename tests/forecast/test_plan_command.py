"""`memfit plan`."""

import importlib.util
import json
import sys

import pytest
import transformers

from memfit.planner import jit_warmup

pytestmark = pytest.mark.integration

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 500}
BUILDERS = """
import torch
from torch import nn

def sized(batch=2, seq=3):
    return nn.Linear(1000, 1000), torch.randn(batch, seq, 1000)

def with_optimizer():
    model = nn.Linear(1000, int(torch.tensor(1000)))
    return model, {"input": torch.randn(2, 1000)}, torch.optim.SGD(model.parameters())

def alone():
    return nn.Linear(2, 2)

def text():
    return "model"

def failing():
    raise KeyError("width")

def untraceable():
    model = nn.Linear(2, 2)
    model.forward = lambda x: torch.from_numpy(x.numpy())
    return model, torch.ones(2)
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    transformers.LlamaConfig(**SIZES, dtype="bfloat16").save_pretrained(tmp_path / "llama")
    (tmp_path / "builders.py").write_text(BUILDERS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("builders", None)


@pytest.fixture
def answer(run):
    def answer(*arguments):
        status, out, err = run("plan", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return answer


def test_a_config_is_answered_for_a_gpu_with_a_cost_and_the_largest_batch(answer):
    found = answer("llama", "--batch", 2048, "--seq", 512, "--device", "8GiB")
    assert "bfloat16, batch 2048x512" in found["step"]
    assert (found["fits_unfitted"], found["fits"], found["is_estimate"]) == (False, True, True)
    assert found["min_bytes"] < found["budget_bytes"] < 8 * 2**30 < found["peak_bytes"]
    assert found["fitted_bytes"] <= found["budget_bytes"]
    assert 0 < found["largest_unfitted_batch"] < 2048 < found["largest_batch"]
    assert found["overhead"] > 0
    assert sum(found["at_peak"].values()) == found["peak_bytes"]


def test_what_cannot_fit_exits_with_1_and_says_what_to_try(run):
    status, out, _ = run("plan", "builders:sized", "--budget", "5MiB", "--device", "cpu")
    assert status == 1
    assert "With memfit         does not fit" in out
    assert "Try more shards" in out


def test_lora_leaves_state_only_for_the_adapters(answer):
    at_peak = answer("llama/config.json", "--seq", 16, "--lora", 2, "--device", "cpu")["at_peak"]
    adapter_bytes = 4 * 2 * (4 * (64 + 64) + 3 * (64 + 128))
    assert at_peak["optimizer_state"] == pytest.approx(2 * adapter_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("options", "parameter_bytes", "state_bytes"),
    [
        (["--dtype", "bf16"], 2e6, 4e6),
        (["--optimizer", "adamw-fused"], 4e6, 8e6),
        (["--optimizer", "adam"], 4e6, 8e6),
        (["--optimizer", "sgd-momentum"], 4e6, 4e6),
        (["--optimizer", "sgd"], 4e6, 0),
        (["--optimizer", "adafactor"], 4e6, 12e3),
        (["--optimizer", "none"], 4e6, 0),
        (["--shards", 4], 1e6, 2e6),
    ],
)
def test_options_change_weights_and_state(answer, options, parameter_bytes, state_bytes):
    timeline = answer("builders:sized", "--device", "cpu", *options)["timeline"]
    assert timeline["parameter"][-1] == pytest.approx(parameter_bytes, rel=0.01)
    assert timeline["optimizer_state"][0] == pytest.approx(state_bytes, rel=0.01)


def test_a_function_gets_the_sizes_and_may_bring_its_optimizer(answer):
    sized = answer("builders.py:sized", "--batch", 5, "--seq", 7, "--device", "cpu")
    assert sized["at_peak"]["input"] == 4 * 5 * 7 * 1000
    assert answer("builders:with_optimizer")["step"].endswith("batch 2x1000, SGD")


@pytest.mark.parametrize(
    ("config", "step"),
    [
        (transformers.BertConfig(**SIZES), "BertForMaskedLM"),
        (
            transformers.ViTConfig(**SIZES, architectures=["ViTModel"]),
            "ViTForImageClassification",
        ),
        (
            transformers.T5Config(
                d_model=16, d_ff=16, num_layers=1, vocab_size=50, decoder_start_token_id=0
            ),
            "T5ForConditionalGeneration",
        ),
    ],
    ids=["encoder", "vision", "encoder and decoder"],
)
def test_a_config_gets_a_head_with_a_loss(answer, tmp_path, config, step):
    config.save_pretrained(tmp_path / "other")
    found = answer("other")
    assert found["step"].startswith(step)
    assert not any("loss" in note for note in found["notes"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["llama", "--device", "H900"], "Unknown device 'H900'. Give a GPU's size"),
        (["llama", "--dtype", "int4"], "is not one of float32"),
        (["llama", "--optimizer", "lion"], "'lion' is not one of"),
        (["llama", "--batch", 0], "--batch"),
        (["llama", "--budget", "80"], "has no unit"),
        (["."], "has no config.json"),
        (["./missing"], "There is no ./missing"),
        (["not a name"], "Check the name"),
        (["unknown"], "upgrade Transformers"),
        (["uneven"], "cannot build a model"),
        (["builders.py"], "builders.py:build"),
        (["nowhere:build"], "Cannot import nowhere"),
        (["builders:build"], "has no function build"),
        (["builders:failing"], "KeyError: 'width'"),
        (["builders:text"], "gave a str"),
        (["builders:alone"], "gave no batch"),
        (["builders:with_optimizer", "--seq", 8], "has no parameter `seq`"),
        (["builders:untraceable"], "cannot be traced on fake tensors at builders.py:"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_next_move(run, tmp_path, arguments, cause):
    for name, config in {
        "unknown": {"model_type": "unknown"},
        "uneven": {"model_type": "gpt2", "n_embd": 10, "n_head": 3},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    status, out, err = run("plan", *arguments)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_extra_says_what_to_install(run, monkeypatch, package):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == package else find(name, *rest),
    )
    status, _, err = run("plan", "llama", "--lora", 2)
    assert status == 2
    assert f"pip install {package}" in err


def test_the_chain_that_warms_the_planner_has_schedules_to_find():
    assert len(jit_warmup.search_a_chain()) > 1


def test_lora_goes_only_on_the_named_layers(answer):
    found = answer("llama", "--seq", 16, "--lora", 2, "--lora-targets", "q_proj, v_proj")
    assert found["timeline"]["optimizer_state"][0] == pytest.approx(2 * 4 * 2 * 2 * 128, rel=0.02)


def test_a_quantised_config_is_planned_as_quantize_does_with_half_a_byte_a_weight(answer, tmp_path):
    sizes = SIZES | {"hidden_size": 512, "intermediate_size": 2048, "dtype": "bfloat16"}
    four_bit = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    transformers.LlamaConfig(**sizes, quantization_config=four_bit).save_pretrained(tmp_path / "q")
    options = "q", "--seq", 16, "--device", "T4"
    found, asked = answer(*options), answer(*options, "--quantize", "nf4", "--lora", 16)
    plain = answer(*options, "--quantize", "none", "--lora", 16)
    assert found["peak_bytes"] == asked["peak_bytes"]
    assert any("LoRA is assumed" in note for note in found["notes"])
    saved_bytes = plain["at_peak"]["parameter"] - found["at_peak"]["parameter"]
    assert saved_bytes == 1.5 * (4 * 512 * 512 + 3 * 512 * 2048)
    assert not sys.modules["bitsandbytes"].functional.name2qmap["dynamic"].is_meta


@pytest.mark.parametrize("kind", [{"load_in_8bit": True}, {"quant_method": "fp8"}])
def test_an_8_bit_config_takes_a_byte_a_weight(answer, tmp_path, kind):
    sizes = SIZES | {"hidden_size": 512, "intermediate_size": 2048, "dtype": "bfloat16"}
    transformers.LlamaConfig(**sizes, quantization_config=kind).save_pretrained(tmp_path / "q")
    options = "q", "--seq", 16, "--device", "T4", "--lora", 16
    found, plain = answer(*options), answer(*options, "--quantize", "none")
    saved_bytes = plain["at_peak"]["parameter"] - found["at_peak"]["parameter"]
    assert saved_bytes == 4 * 512 * 512 + 3 * 512 * 2048
    assert found["peak_bytes"] < plain["peak_bytes"]


def test_a_config_of_weights_that_are_not_modelled_says_so(answer, tmp_path):
    config = transformers.LlamaConfig(**SIZES, quantization_config={"quant_method": "aqlm"})
    config.save_pretrained(tmp_path / "aqlm")
    assert any("aqlm weights" in note for note in answer("aqlm", "--seq", 16)["notes"])


def test_autocast_keeps_float32_weights_and_saves_less(answer):
    options = "llama", "--batch", 64, "--seq", 256, "--device", "H100"
    whole, mixed = answer(*options, "--dtype", "fp32"), answer(*options, "--autocast", "bf16")
    assert mixed["at_peak"]["parameter"] == whole["at_peak"]["parameter"]
    assert mixed["at_peak"]["activation"] < 0.9 * whole["at_peak"]["activation"]


def test_an_8_bit_optimizer_keeps_two_bytes_a_weight(answer):
    timeline = answer("builders:sized", "--device", "T4", "--optimizer", "adamw-8bit")["timeline"]
    assert timeline["optimizer_state"][0] == pytest.approx(2e6, rel=0.03)


def test_offloading_counts_towards_the_exit_status_only_when_asked_for(run, tmp_path):
    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained(tmp_path / "wide")
    options = "plan", "wide", "--seq", 128, "--device", "1200MiB"
    status, out, _ = run(*options)
    assert (status, "It would fit with `--offload all`" in out) == (1, True)
    status, out, _ = run(*options, "--offload", "all", "--json")
    found = json.loads(out)
    assert (status, found["with_memfit"]["fits"], found["fits"]) == (0, False, True)
    assert found["offloaded"][0]["category"] == "optimizer_state"
    assert run(*options, "--offload", "all", "--host-budget", "10MiB")[0] == 1
