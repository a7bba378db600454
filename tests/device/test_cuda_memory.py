"""What CUDA's libraries and its caching allocator add to a step, at real sizes."""

import gc
import json
import random
import re

import pytest
import torch
from torch import nn

import memfit
from memfit import emulator
from memfit.device.lookup import backend_of
from memfit.sizes import parse_size

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("sizes_only")]
MIB = 2**20


class Tower(nn.Sequential):
    def __init__(self, width=512, depth=8, wide=1):
        def block():
            return nn.Linear(width, wide * width), nn.GELU(), nn.Linear(wide * width, width)

        with torch.device("cuda"):
            super().__init__(*(layer for _ in range(depth // 2) for layer in block()))

    def forward(self, x):
        return super().forward(x).square().mean()


def train(model, budget, rows, steps=3, **options):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    optimizer = torch.optim.AdamW(model.parameters())
    if budget is not None:
        memfit.fit(model, budget, optimizer=optimizer, **options)
    for _ in range(steps):
        model(torch.empty(rows, model[0].in_features, device="cuda").normal_()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def min_bytes_of(model, rows):
    with pytest.raises(memfit.BudgetError) as caught:
        train(model, 1024, rows)
    return caught.value.min_bytes


@pytest.fixture
def card_of():
    """Makes the card as small as the test asks."""

    def limit(nbytes):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "workspace_bytes",
    [
        pytest.param(None, marks=pytest.mark.fresh_process, id="default"),
        pytest.param(
            204 * MIB,
            marks=pytest.mark.fresh_process(env={"CUBLAS_WORKSPACE_CONFIG": ":208896:1"}),
            id="as large as on ROCm",
        ),
    ],
)
def test_cublas_is_counted_once_and_is_no_operators_workspace(
    workspace_bytes, tmp_path, monkeypatch
):
    monkeypatch.setenv("MEMFIT_CACHE_DIR", str(tmp_path))
    model = Tower()
    min_bytes = min_bytes_of(model, 2**14)
    assert min_bytes > 2 * (workspace_bytes or 0)
    # The next process starts without the workspaces.
    torch._C._cuda_clearCublasWorkspaces()
    assert 0.85 * min_bytes < train(model, min_bytes, 2**14) <= min_bytes
    (file,) = tmp_path.glob("operators-*")
    entries = map(json.loads, file.read_text().splitlines())
    products = [it["workspace_bytes"] for it in entries if "mm." in it["operator"]]
    assert products
    assert max(products) < MIB


@pytest.mark.fresh_process
def test_a_product_is_measured_without_what_cublas_allocates_once(tmp_path, monkeypatch):
    from memfit.compiler.costs.model import Costs
    from memfit.compiler.fake_memory import as_op

    monkeypatch.setenv("MEMFIT_CACHE_DIR", str(tmp_path))
    square = torch.empty(256, 256, device="cuda")
    op, values = as_op(torch.ops.aten.mm.default, (square, square), {}, torch.empty_like(square))
    assert Costs(square.device, "model").of(op, values, 2**30)[1:] == (0, True)
    assert torch.cuda.memory_allocated() > 8 * MIB


@pytest.mark.parametrize(
    "allocator",
    [
        pytest.param(it, marks=pytest.mark.fresh_process(env={"PYTORCH_CUDA_ALLOC_CONF": it}))
        for it in ("max_split_size_mb:21", "roundup_power2_divisions:2")
    ],
)
def test_the_budget_holds_where_blocks_are_much_larger_than_requests(allocator):
    # Each activation takes 33 MiB, and these leave cached blocks of 48 MiB that are never split.
    cached = [torch.empty(48 * MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    del cached
    model = Tower()
    assert train(model, 450 * MIB, 33 * 512) <= 450 * MIB
    assert memfit.plan_of(model).recomputed


@pytest.mark.parametrize("form", ["auto", "bytes"])
def test_a_budget_that_is_the_whole_card_is_one_that_the_allocator_can_serve(form, card_of):
    def make():
        return Tower(1024, depth=12, wide=4)

    # The card is so small that the cheapest plan for it would leave no byte for fragmentation.
    card_bytes = train(make(), 0.5, 2**14) + 48 * MIB
    card_of(card_bytes)
    model = make()
    assert train(model, "auto" if form == "auto" else card_bytes, 2**14, steps=4) < card_bytes
    assert memfit.plan_of(model).recomputed
    if form == "bytes":
        assert "of the budget is left unused" in str(memfit.plan_of(model))


@pytest.mark.parametrize(("card_share", "is_plain"), [(1.1, False), (2, True)])
def test_a_step_runs_plain_only_if_the_card_has_room_for_fragments(card_share, is_plain, card_of):
    plain_bytes = train(Tower(1024, depth=12, wide=4), None, 2**14)
    card_of(card_share * plain_bytes)
    model = Tower(1024, depth=12, wide=4)
    train(model, int(1.1 * plain_bytes), 2**14, steps=4)
    assert ("runs as plain PyTorch" in str(memfit.plan_of(model))) == is_plain


class Speaker(Tower):
    """Its logits are far larger than all else, and their segments get cut up by small tensors."""

    def __init__(self):
        super().__init__(1024, depth=12, wide=4)
        self.append(nn.Linear(1024, 2**14, device="cuda"))

    def forward(self, x):
        return nn.Sequential.forward(self, x).log_softmax(1)[:, 0].mean()


@pytest.mark.parametrize("is_full", [True, False])
def test_changing_sizes_on_a_full_card_do_not_run_out_through_fragmentation(is_full, card_of):
    card_of((5 if is_full else 16) * 2**30)
    model, choose, notes = Speaker(), random.Random(2), set()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    memfit.fit(model, "auto" if is_full else "4GiB", optimizer=optimizer)
    for _ in range(20):
        model(torch.empty(choose.randint(2**13, 2**14), 1024, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
        notes.update(memfit.plan_of(model).notes)
    assert any("cache was emptied" in note for note in notes) == is_full


@pytest.mark.fresh_process
def test_expandable_segments_are_recommended_where_lengths_have_fragmented_the_cache():
    model = Tower(1024, depth=12, wide=4)
    optimizer = torch.optim.AdamW(model.parameters())
    memfit.fit(model, "2GiB", optimizer=optimizer)
    for rows in (11_000, 13_000, 15_000):
        model(torch.empty(rows, 1024, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
    advice = re.search(r"expandable_segments:True it would need (.+)", str(memfit.plan_of(model)))
    assert parse_size(advice[1]) < 0.8 * torch.cuda.max_memory_reserved()


@pytest.mark.fresh_process
def test_the_plan_says_what_will_be_reserved():
    model = Tower(1024, depth=12, wide=4)
    train(model, "2GiB", 2**14, steps=1)
    said = re.search(r"will reserve about ([\d.]+ \w+)", str(memfit.plan_of(model)))[1]
    train(model, "2GiB", 2**14)
    assert parse_size(said) == pytest.approx(torch.cuda.max_memory_reserved(), rel=0.1)


def test_a_new_length_under_accumulation_copies_no_gradients(monkeypatch):
    model, to_host = memfit.fit(Tower(1024), "4GiB", optimizer=[]), []
    model(torch.empty(4096, 1024, device="cuda")).backward()
    before = emulator.counters().bytes_to_host if emulator.is_active() else 0
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: to_host.append(tensor.nbytes))
    for rows in (4000, 3900):
        model(torch.empty(rows, 1024, device="cuda")).backward()
    assert to_host == []
    assert not emulator.is_active() or emulator.counters().bytes_to_host - before < 1024


@pytest.mark.parametrize("capture", [True, False])
def test_cudnn_does_not_benchmark_in_either_pass_of_a_fitted_step(capture, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, seen = Tower(64), []

    @torch.compiler.disable
    def look(*_):
        seen.append(torch.backends.cudnn.benchmark)

    model[0].register_forward_hook(look)
    model[0].weight.register_hook(look)
    memfit.fit(model, "auto", optimizer=[], capture=capture)
    loss = model(torch.ones(8, 64, device="cuda"))
    look()
    loss.backward()
    look()
    assert seen == [False, True, False, True]


def test_a_backward_pass_that_fails_gives_cudnn_benchmark_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = memfit.fit(Tower(64), "auto", optimizer=[])
    model[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(8, 64, device="cuda")).backward()
    model(torch.ones(8, 64, device="cuda"))
    gc.collect()
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize("nbytes", [1, 513, MIB, MIB + 1, 9 * MIB + 7, 19 * MIB + 1, 70 * MIB - 9])
def test_no_block_is_larger_than_memfit_allows(nbytes):
    before = torch.cuda.memory_allocated()
    block = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    allowed_bytes = backend_of(block.device).block_bytes(nbytes)
    assert allowed_bytes - MIB <= torch.cuda.memory_allocated() - before <= allowed_bytes


@pytest.mark.fresh_process
def test_a_loss_has_the_peaks_that_a_real_gpu_recorded():
    """The figures are those of a snapshot in the course Efficient DL Systems (MIT licence)."""
    logits = torch.empty(1024, 128_000, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.zeros(1024, dtype=torch.long, device="cuda")
    torch.nn.functional.cross_entropy(logits, labels).backward()
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] == 1_048_584_196
    assert torch.cuda.max_memory_reserved() == 1_050_673_152
