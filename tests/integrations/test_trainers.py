"""memfit inside Hugging Face's Trainer, Lightning, Accelerate and pytest, and around a script."""

import gc
import runpy
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from support import meter
from support.models import Stack, rows
from support.paths import ROOT

import memfit
from memfit.integrations import lightning as for_lightning
from memfit.integrations import transformers as for_transformers
from memfit.recorder.api import built_probe

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:.*(num_workers|pin_memory|LeafSpec).*"),
]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_trainer(*callbacks):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64,
        n_positions=128,
        n_embd=32,
        n_layer=3,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    texts = [torch.randint(1, 64, (count,)) for count in range(80, 128)]

    def pad(texts):
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "labels": ids.where(ids > 0, -100),
        }

    options = {"logging_steps": 1, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=3,
        gradient_accumulation_steps=2,
        use_cpu=True,
        remove_unused_columns=False,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, pad, texts, callbacks=list(callbacks))
    trainer.train()
    assert "forward" not in vars(model)
    assert "training_step" not in vars(trainer)
    return [
        it[key] for it in trainer.state.log_history for key in ("loss", "grad_norm") if key in it
    ]


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = Stack(depth=4), []

    def training_step(self, batch, batch_idx):
        loss = self.net(batch)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(float(self.trainer.callback_metrics["loss"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


def in_lightning(*callbacks, kind=Automatic):
    torch.manual_seed(0)
    module, quiet = kind(), {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, callbacks=list(callbacks), **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader([rows()[0] for _ in range(4)], None))
    assert "training_step" not in vars(module)
    return module.losses


@pytest.mark.parametrize(
    ("train", "callback"),
    [
        # Its budget is a share of a peak that includes whatever earlier tests have left.
        pytest.param(in_trainer, for_transformers.MemfitCallback, marks=pytest.mark.fresh_process),
        (in_lightning, for_lightning.MemfitCallback),
        (lambda *it: in_lightning(*it, kind=Manual), for_lightning.MemfitCallback),
    ],
    ids=["Trainer", "Lightning", "Lightning, manual"],
)
def test_a_callback_records_explains_running_out_and_fits(train, callback, capsys):
    gc.collect()
    wanted = train(watching := callback(record="plain.memfit"))
    assert memfit.load("plain.memfit").summary()["steps"] == len(wanted) // (
        1 + (train is in_trainer)
    )
    limit = int(0.65 * watching.recording.peak_bytes)

    gc.collect()
    with pytest.raises(torch.OutOfMemoryError):
        train(callback(limit=limit))
    assert "memfit: out of memory on cpu, in step 1" in capsys.readouterr().err
    assert len(list(Path().glob("memfit-oom-*.memfit"))) == 1

    gc.collect()
    assert train(fitting := callback(limit, limit=limit)) == pytest.approx(wanted, 1e-4)
    assert fitting.plan.recomputed


def test_lightning_can_step_in_the_backward_pass_and_an_accumulating_trainer_is_refused():
    stepping = for_lightning.MemfitCallback(0.5, step_in_backward=True)
    assert in_lightning(stepping) == pytest.approx(in_lightning(), 1e-4)
    assert "in the backward pass" in str(stepping.plan)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        in_trainer(for_transformers.MemfitCallback(1.0, step_in_backward=True))


def test_a_callback_refuses_bad_input_when_it_is_made():
    for arguments, options, words in [
        ((), {}, "nothing to do"),
        (("8 apples",), {}, "not a size"),
        (("8GiB",), {"backend": "tvm"}, "Unknown backend"),
        ((), {"limit": "0B"}, "above zero"),
    ]:
        with pytest.raises(ValueError, match=words):
            for_transformers.MemfitCallback(*arguments, **options)


def test_the_accelerate_example(capsys):
    main = runpy.run_path(ROOT / "examples" / "accelerate_loop.py")["main"]
    main(["--record", "plain.memfit"])
    wanted, limit = capsys.readouterr().out, f"{memfit.load('plain.memfit').peak_bytes // 2}B"
    with pytest.raises(torch.OutOfMemoryError):
        main(["--record", "failed.memfit", "--limit", limit])
    assert "memfit show failed.memfit" in capsys.readouterr().err
    gc.collect()
    main(["--record", "fitted.memfit", "--limit", limit, "--budget", limit])
    assert capsys.readouterr().out == wanted
    assert wanted.count("loss") == 6


def python(*arguments):
    built_probe()
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_marker_fails_a_test_over_its_limit_and_shows_the_owners():
    Path("test_marked.py").write_text(
        """if True:
    import pytest, torch
    def step(rows):
        torch.nn.Sequential(torch.nn.Linear(64, 1024))(torch.ones(rows, 64)).sum().backward()
    @pytest.mark.memfit_limit("2MiB")
    def test_small(): step(8)
    @pytest.mark.memfit_limit("2MiB")
    def test_large(): step(1024)
    @pytest.mark.memfit_limit("2 apples")
    def test_misspelt(): pass
    @pytest.mark.memfit_limit("2MiB")
    def test_wrong(): assert 1 == 2
    """
    )
    out = python("-m", "pytest", "--strict-markers", "-rA", "test_marked.py").stdout
    assert "PASSED test_marked.py::test_small" in out
    assert "3 failed, 1 passed" in out
    for words in (
        "over the limit of 2.0 MiB",
        "Sequential.0",
        "not a size",
        "1 == 2",
    ):
        assert words in out


SCRIPT = """
import torch
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
body = nn.Sequential(*(it for _ in range(8) for it in (nn.Linear(64, 64), nn.GELU(), nn.Dropout())))
model = nn.Sequential(body, nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(4):
    called = model if step % 2 else body
    loss = nn.MSELoss()(called(torch.randn(4096, 64))[:, :1], torch.ones(4096, 1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.5f}")
"""


def test_run_fits_a_script_that_knows_nothing_of_memfit(capsys):
    Path("train.py").write_text(SCRIPT)
    start_bytes = meter.reset_peak()
    runpy.run_path("train.py")
    assert meter.counters.peak - start_bytes > 24 * 2**20
    done = python("-m", "memfit", "run", "--limit", "14MiB", "--budget", "14MiB", "train.py")
    assert (done.returncode, done.stdout) == (0, capsys.readouterr().out), done.stderr
    assert "memfit: fitting Sequential to 14MiB" in done.stderr
    assert "the budget held: the peak was" in done.stderr
    summary = memfit.load("train.memfit").summary()
    assert summary["plans"][0]["recomputed"]
    assert "Lower the budget." in str(summary["devices"]["cpu"]["remedies"])


def test_run_says_when_there_was_nothing_to_fit_or_the_budget_is_none(run):
    Path("train.py").write_text("import torch\ntorch.ones(3, requires_grad=True).sum().backward()")
    assert "NOT APPLIED" in python("-m", "memfit", "run", "--budget", "1GiB", "train.py").stderr
    status, _, error = run("run", "--budget", "lots", "train.py")
    assert (status, "not a size" in error) == (2, True)


def test_run_fits_a_frozen_network_that_is_trained_through_and_says_if_the_budget_broke():
    Path("train.py").write_text(
        """if True:
    import torch
    from torch import nn
    body = nn.Sequential(*(it for _ in range(12) for it in (nn.Linear(64, 64), nn.Tanh())))
    body.requires_grad_(False)
    prompt = nn.Parameter(torch.zeros(64))
    optimizer = torch.optim.SGD([prompt])
    for _ in range(2):
        body(torch.randn(4096, 64) + prompt).sum().backward()
        optimizer.step()
    torch.ones(5 * 2**20)
    """
    )
    done = python("-m", "memfit", "run", "--budget", "9MiB", "train.py")
    assert "memfit: fitting Sequential to 9MiB" in done.stderr
    assert memfit.load("train.memfit").summary()["plans"][0]["recomputed"]
    assert "THE BUDGET DID NOT HOLD: the peak of 20." in done.stderr
