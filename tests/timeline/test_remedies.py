"""Each remedy is followed: a program runs out, and with the advice applied it runs to its end.

The programs are scripts. Wherever the advice is a line of code, that very text goes into them.
"""

import gc
import re
import textwrap

import pytest
import torch
from support.recorded import Net, cpu, held_before
from torch import nn

import memfit

pytestmark = pytest.mark.integration

MIB = 2**20

LOOP = """
model = {model}
{fit}
optimizer = {optimizer}
def loss_of(batch):
    return {loss}
{wrap}
kept = []
for step in range({steps}):
    batch = {batch}
    {backward}
    optimizer.step()
    {clear}
"""
USUAL = {
    "model": "Net(depth=8)",
    "fit": "",
    "optimizer": "torch.optim.SGD(model.parameters())",
    "loss": "model(batch).float().square().mean()",
    "wrap": "",
    "steps": 2,
    "batch": "torch.randn(2048, 64)",
    "backward": "loss_of(batch).backward()",
    "clear": "optimizer.zero_grad()",
}
WIDE = {"model": "Net(512, 4)", "batch": "torch.randn(4, 512)"}
"""Its parameters take 4 MiB, and its activations next to nothing."""


def plain(depth):
    return nn.Sequential(*(it for _ in range(depth) for it in (nn.Linear(64, 64), nn.Tanh())))


class Words(nn.Module):
    def __init__(self, has_loss):
        super().__init__()
        self.body, self.head, self.has_loss = nn.Linear(16, 16), nn.Linear(16, 2000), has_loss

    def forward(self, x):
        logits = self.head(self.body(x).tanh())
        return words_loss(logits) if self.has_loss else logits


def words_loss(logits):
    return nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


def sparse_weight():
    """`fit` cannot count one."""
    return nn.Parameter(torch.eye(64).to_sparse(), requires_grad=False)


class SparseLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = sparse_weight()
        self.adapter = nn.Linear(64, 64)

    def forward(self, x):
        return (x @ self.weight.to_dense() + self.adapter(x)).tanh().sin().cos()


class Scratchy(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        for it, update in zip(parameters, [1e-3 * it.grad for it in parameters], strict=True):
            it -= update


class InPlace(Scratchy):
    @torch.no_grad()
    def step(self):
        for it in self.param_groups[0]["params"]:
            it.add_(it.grad, alpha=-1e-3)


class Program:
    """A script that runs with a fixed amount of room."""

    def __init__(self, room_mib, template=LOOP, **parts):
        self.room_bytes, self.template, self.parts = int(room_mib * MIB), template, USUAL | parts

    def run(self, path=None, **changes):
        code = textwrap.dedent(self.template).format(**self.parts | changes)
        limit, scope = held_before().total() + self.room_bytes, globals() | {"Net": Net}
        try:
            with memfit.record(path, limit=limit, device="cpu") as recording:
                exec(compile(code, "train.py", "exec"), scope)
        finally:
            scope.update(dict.fromkeys(scope))  # Dynamo keeps a traced script's globals alive.
        return recording

    def failure(self, tmp_path):
        with pytest.raises(torch.OutOfMemoryError):
            self.run(tmp_path / "failed")
        gc.collect()
        return cpu(memfit.load(tmp_path / "failed"))["ooms"][-1]


def names(moment):
    return [it["name"] for it in moment["remedies"]]


def lines(moment, name):
    """The code in the advice of this name."""
    advice = next(it["advice"] for it in moment["remedies"] if it["name"] == name)
    return re.findall("`([^`]+)`", advice)


def test_activations_are_recomputed_or_the_batch_is_halved(tmp_path):
    program = Program(7.5)
    failure = program.failure(tmp_path)
    assert names(failure)[:2] == ["recompute", "smaller_batch"]
    program.run(fit=lines(failure, "recompute")[0])
    program.run(backward=lines(failure, "smaller_batch")[0])


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


@pytest.mark.parametrize(
    ("room_mib", "parts"),
    [
        (11, {"model": "plain(8)", "loss": "penalty(model, batch)"}),
        (
            14,
            {
                "model": "nn.LSTM(32, 32, 2, batch_first=True)",
                "loss": "model(batch)[0].mean()",
                "batch": "torch.randn(64, 64, 32)",
            },
        ),
    ],
)
def test_a_second_derivative_or_an_lstm_is_not_sent_to_fit(room_mib, parts, tmp_path):
    program = Program(room_mib, steps=1, **parts)
    failure = program.failure(tmp_path)
    assert not {"recompute", "split"} & set(names(failure))
    program.run(backward=lines(failure, "smaller_batch")[0])


def test_a_compiled_model_that_fails_in_its_first_forward_pass_is_known_to_train(tmp_path):
    program = Program(2, model="torch.compile(plain(4), backend='aot_eager')")
    failure = program.failure(tmp_path)
    assert failure["phase"] == "forward"
    assert "backward()" in lines(failure, "smaller_batch")[0]


@pytest.mark.parametrize("kind", ["SparseAdam", "Adagrad"])
def test_sparse_gradients_are_not_sent_to_an_optimizer_that_refuses_them(kind):
    parts = {"model": "nn.Embedding(10000, 32, sparse=True)", "batch": "torch.arange(512)"}
    found = cpu(Program(64, optimizer=f"torch.optim.{kind}(model.parameters())", **parts).run())
    assert found["at_peak"]["optimizer_state"] > MIB
    assert "optimizer_state" not in names(found)


def test_a_batch_of_one_row_is_shortened_and_not_halved(tmp_path):
    program = Program(6, model="plain(12)", batch="x = torch.randn(1, 2048, 64)")
    (line,) = lines(program.failure(tmp_path), "smaller_batch")
    program.run(backward=f"{line}; loss_of(x).backward()")


def test_a_refused_model_is_told_to_checkpoint_and_never_to_call_fit(tmp_path):
    template = """
    model = nn.Sequential(*(SparseLayer() for _ in range(8)))
    x = torch.randn(1024, 64)
    for layer in model:
        {call}
    x.sum().backward()
    """
    program = Program(5, template, call="x = layer(x)")
    failure = program.failure(tmp_path)
    assert "memfit.fit" not in str(failure["remedies"])
    assert names(failure)[0] == "checkpoint"
    program.run(call=lines(failure, "checkpoint")[-1])


def test_a_refused_transformer_is_told_its_own_switch(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=6, use_cache=False, **sizes)
    template = """
    from transformers import LlamaConfig, LlamaModel
    model = LlamaModel(LlamaConfig(**{config}))
    model.sparse = sparse_weight()
    {fit}
    model(torch.zeros(16, 32, dtype=torch.long))[0].sum().backward()
    """
    program = Program(4, template, config=config.to_diff_dict())
    program.run(fit=lines(program.failure(tmp_path), "checkpoint")[-1])


def test_a_fitted_run_is_told_to_lower_its_budget_until_it_is_at_its_floor():
    program = Program(64, model="Net(depth=4)", fit="memfit.fit(model, 1.0)")
    loose = cpu(program.run())
    tight = cpu(program.run(fit=lines(loose, "recompute")[0]))
    assert tight["peak_bytes"] < 0.8 * loose["peak_bytes"]
    assert not {"recompute", "split"} & set(names(tight))


@pytest.mark.parametrize("has_loss", [True, False])
def test_logits_are_run_in_slices_by_fit(has_loss, tmp_path):
    loss = "model(batch)" if has_loss else "words_loss(model(batch))"
    program = Program(12, model=f"Words({has_loss})", loss=loss, batch="torch.randn(1024, 16)")
    failure = program.failure(tmp_path)
    assert names(failure)[0] == "split"
    assert "one_tensor" not in names(failure)
    first, *others = lines(failure, "split")
    assert any("--budget auto" in it for it in others) == has_loss
    program.run(**{"fit" if has_loss else "wrap": first})


def test_one_tensor_that_fit_cannot_slice_is_sliced_by_hand(tmp_path):
    program = Program(4, "x = torch.randn(1024, 64)\n{use}", use="torch.cdist(x, x).min()")
    (line,) = lines(program.failure(tmp_path), "one_tensor")
    program.run(use=line.replace("...", "torch.cdist(part, x).min()"))


RETRY = """
model = Net(depth=8)
def attempt(rows):
    model(torch.randn(rows, 64)).sum().backward()
failed = False
try:
    attempt(4096)
{handler}
{afterwards}
"""


@pytest.mark.parametrize(
    ("handler", "afterwards"),
    [
        ("except torch.OutOfMemoryError: attempt(1024)", ""),
        ("except torch.OutOfMemoryError as error: kept = error", "attempt(1024)"),
    ],
)
def test_a_retry_is_told_that_the_exception_holds_the_memory(handler, afterwards, tmp_path):
    program = Program(8, RETRY, handler=handler, afterwards=afterwards)
    failure = program.failure(tmp_path)
    assert names(failure)[0] == "caught_exception"
    assert failure["remedies"][0]["frees_bytes"] > 5 * MIB
    assert "no_grad" not in names(failure)
    _, handler, afterwards = lines(failure, "caught_exception")
    program.run(handler=handler, afterwards=afterwards.replace("...", "attempt(1024)"))


def test_a_failure_that_is_caught_within_a_pass_is_not_blamed_for_a_later_one(tmp_path):
    def trying(layer, x):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(64 * MIB)
        return layer(x)

    program = Program(7.5, "Net(depth=8, call=_call)(torch.randn(2048, 64))")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "_call", trying)
        assert names(program.failure(tmp_path))[0] == "recompute"


def test_a_peak_in_inference_has_remedies_that_lower_it():
    template = "model, batch = Net(depth=8).eval(), torch.randn(2048, 64)\n{mode}\n    {call}"
    program = Program(64, template, mode="if True:", call="model(batch).softmax(1)")
    tracked = cpu(program.run())
    assert names(tracked)[0] == "no_grad"
    (mode,) = lines(tracked, "no_grad")
    untracked = cpu(program.run(mode=mode))
    halved = cpu(program.run(mode=mode, call=lines(untracked, "smaller_batch")[0]))
    saved_bytes = untracked["peak_bytes"] - halved["peak_bytes"]
    assert tracked["peak_bytes"] - untracked["peak_bytes"] > 6 * MIB
    assert saved_bytes == pytest.approx(untracked["remedies"][0]["frees_bytes"], rel=0.1)


def test_validation_without_no_grad_is_told_apart_from_training(tmp_path):
    template = (
        LOOP + "for rows in (64, 64, 4096):\n    {mode}\n        model(torch.randn(rows, 64))"
    )
    program = Program(7, template, batch="torch.randn(64, 64)", mode="if True:")
    program.run(mode=lines(program.failure(tmp_path), "no_grad")[0])


@pytest.mark.parametrize(
    ("room_mib", "name", "before", "after"),
    [
        (19, "fused_optimizer", "AdamW({}, foreach=True)", "AdamW({}, {})"),
        (17.2, "fused_optimizer", "AdamW({})", "AdamW({}, {})"),
        (15, "foreach_off", "RMSprop({}, foreach=True)", "RMSprop({}, {})"),
    ],
)
def test_a_failure_in_pytorchs_optimizers_names_the_option(room_mib, name, before, after, tmp_path):
    optimizer = "torch.optim." + before.format("model.parameters()")
    program = Program(room_mib, optimizer=optimizer, **WIDE)
    (option,) = lines(program.failure(tmp_path), name)
    program.run(optimizer="torch.optim." + after.format("model.parameters()", option))


def test_a_foreign_optimizer_is_told_to_work_in_place_and_not_to_step_in_backward(tmp_path):
    program = Program(10, optimizer="Scratchy(model.parameters())", **WIDE)
    failure = program.failure(tmp_path)
    assert "in_place_optimizer" in names(failure)
    assert not {"step_in_backward", "fused_optimizer"} & set(names(failure))
    program.run(optimizer="InPlace(model.parameters())")


def test_state_that_can_never_fit_gets_only_remedies_that_shrink_it(tmp_path):
    adam = {"optimizer": "torch.optim.AdamW(model.parameters())"}
    program = Program(12, **WIDE | adam | {"batch": "torch.randn(128, 512)"})
    large = Program(24, **adam, model="Net(256, 24)", batch="torch.randn(384, 256)")
    failure = large.failure(tmp_path)
    assert failure["phase"] == "forward"
    assert failure["training_state_bytes"] > 24 * MIB
    assert not {"recompute", "smaller_batch"} & set(names(failure))
    optimizer, halved = lines(failure, "optimizer_state")
    large.run(optimizer=optimizer, backward=halved)

    failure = program.failure(tmp_path)
    assert names(failure) == ["optimizer_state", "parameters"]
    program.run(optimizer=lines(failure, "optimizer_state")[0])
    program.run(fit=lines(failure, "parameters")[0], batch="torch.randn(128, 512).bfloat16()")


def test_the_post_mortem_says_when_no_remedy_is_enough_by_itself(tmp_path, capsys):
    adam = "torch.optim.AdamW(model.parameters())"
    for room_mib, is_enough in ((6, False), (12, True)):
        Program(room_mib, optimizer=adam, **WIDE).failure(tmp_path)
        assert ("None of these is enough" not in capsys.readouterr().err) == is_enough


def test_half_precision_is_not_advised_twice():
    half = {"model": "Net(512, 4).bfloat16()", "batch": "torch.randn(4, 512).bfloat16()"}
    assert "parameters" not in names(cpu(Program(64, **half).run()))


def test_gradients_are_stepped_in_backward_unless_they_accumulate_or_are_clipped(tmp_path):
    program = Program(7.8, **WIDE)
    program.run(wrap=lines(program.failure(tmp_path), "step_in_backward")[0])
    clipped = "loss_of(batch).backward(); nn.utils.clip_grad_norm_(model.parameters(), 1)"
    for backward in (clipped, "loss_of(batch).backward(); loss_of(batch).backward()"):
        roomy = Program(64, **WIDE | {"backward": backward})
        assert "step_in_backward" not in names(cpu(roomy.run()))


def test_gradients_of_the_last_step_are_cleared_sooner(tmp_path):
    late = "loss = loss_of(batch); optimizer.zero_grad(); loss.backward()"
    parts = {"backward": late, "clear": "", "batch": "torch.randn(320, 512)"}
    program = Program(14, **WIDE | parts)
    program.run(clear=lines(program.failure(tmp_path), "zero_grad")[0])


@pytest.mark.parametrize(
    "value", ["loss_of(batch)", "next(model.parameters()).sum() + torch.ones(2**17)"]
)
def test_a_leak_with_a_graph_is_replaced_by_a_number(value, tmp_path):
    keep = f"value = {value}; kept.append({{}}); optimizer.zero_grad()"
    program = Program(6, steps=12, batch="torch.randn(256, 64)", clear=keep.format("value"))
    failure = program.failure(tmp_path)
    assert names(failure)[0] == "leak"
    for line in lines(failure, "leak"):
        program.run(clear=keep.format(line))


@pytest.mark.parametrize("is_in_cycle", [False, True])
def test_a_leak_without_a_graph_is_summed_up_or_collected(is_in_cycle, tmp_path):
    keep = "ring = [value]; ring += [ring]; {}" if is_in_cycle else "kept += [{}]"
    keep = f"value = torch.ones(2**17); {keep}"
    program = Program(4, steps=10, batch="torch.randn(64, 64)", clear=keep.format("value"))
    gc.disable()
    try:
        failure = program.failure(tmp_path)
        assert names(failure)[0] == "leak"
        program.run(clear=keep.format(*lines(failure, "leak")))
    finally:
        gc.enable()


def test_results_of_the_step_before_are_deleted(tmp_path):
    model = "nn.Sequential(nn.Linear(64, 64), nn.Upsample(scale_factor=16))"
    program = Program(6, model=model, backward="output = model(batch); loss = output[0, 0, 0]")
    program.parts["batch"] = "torch.randn(8, 128, 64)"
    program.run(clear=lines(program.failure(tmp_path), "earlier_results")[0])


def test_a_tensor_that_nothing_uses_is_deleted(tmp_path):
    program = Program(8, fit="x = torch.zeros(7 * MIB // 4)", batch="torch.randn(512, 64)")
    program.run(wrap=lines(program.failure(tmp_path), "unused")[0])
