"""Recording on a GPU, judged by the caching allocator's own counters."""

import gc
import json

import pytest
import torch
from support.recorded import Net, made, nbytes, state_of, train

import memfit

pytestmark = pytest.mark.cuda
WIDTH = 1024


def batch(rows=4096):
    return torch.randn(rows, WIDTH, device="cuda")


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
def test_the_peak_and_the_categories(wrap):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with memfit.record() as recording:
        model = Net(WIDTH).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        train(wrap(model), optimizer, make_batch=batch)
    stats, summary = torch.cuda.memory_stats(), recording.summary()
    device = summary["devices"]["cuda:0"]
    assert (summary["steps"], summary["notes"], device["leaks"]) == (3, [], [])
    assert recording.peak_bytes == device["peak_bytes"] == stats["requested_bytes.all.peak"]
    assert device["peak_reserved_bytes"] == stats["reserved_bytes.all.peak"]
    assert device["most_by_category"]["parameter"] == nbytes(model.parameters())
    assert device["most_by_category"]["gradient"] == nbytes(model.parameters())
    on_device = (tensor for tensor in state_of(optimizer) if tensor.is_cuda)
    assert device["most_by_category"]["optimizer_state"] == nbytes(on_device)
    assert not torch._C._cuda_isHistoryEnabled()


def test_the_backward_threads_allocations_point_to_their_forward_lines():
    model = Net(WIDTH).cuda()
    with memfit.record() as recording:
        model(batch()).sum().backward()
    forward, backward = (
        [(it.module, it.where) for it in made(recording, operator=operator)]
        for operator in ("aten::tanh", "aten::tanh_backward")
    )
    assert len(forward) == 4
    assert backward == forward[::-1]


def test_a_limit_gives_a_real_failure_and_ends_with_the_recording(tmp_path, capsys):
    model = Net(WIDTH, depth=24).cuda()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**28
    with pytest.raises(torch.OutOfMemoryError), memfit.record(tmp_path / "run", limit=limit):
        model(batch())
    failure = memfit.load(tmp_path / "run").summary()["devices"]["cuda:0"]["ooms"][-1]
    assert (failure["phase"], failure["remedies"][0]["name"]) == ("forward", "recompute")
    assert failure["live_bytes"] <= failure["reserved_bytes"] <= limit
    assert "out of memory on cuda:0" in capsys.readouterr().err
    assert model(batch()).shape == (4096, WIDTH)


def test_a_history_that_the_user_keeps_is_not_spoiled():
    torch.cuda.memory._record_memory_history()
    try:
        with pytest.raises(RuntimeError, match="already being recorded"), memfit.record():
            pass
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_a_compiled_step_names_its_buffers_and_its_wrappers_run(run):
    with memfit.record() as recording:
        model = Net(WIDTH).cuda()
        train(torch.compile(model), torch.optim.SGD(model.parameters(), 0.1), make_batch=batch)
    fused = [it for it in made(recording, step=3) if (it.kernel or "").startswith("triton_")]
    assert fused
    assert all(it.buffer and it.shape and it.module and it.where for it in fused)
    (graph,) = recording.summary()["graphs"]
    for path in graph["wrappers"]:
        status, out, _ = run("wrapper", path, "--json")
        assert (status, json.loads(out)["device"]) == (0, "cuda:0")
