"""Two gloo ranks on loopback."""

import os

import torch
from support.models import Stack, rows
from support.training import assert_same, state_of
from torch import distributed, multiprocessing, nn

import memfit


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    states = []
    for is_fitted in (False, True):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(Stack(depth=3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if is_fitted:
            memfit.fit(model, 0.2, optimizer=optimizer)
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            model(*rows()).backward()
            optimizer.step()
        states.append(state_of(model))
    assert_same(*states)
    assert memfit.plan_of(model).recomputed
    memfit.plan_of(model).save_svg(folder / "plots")
    distributed.destroy_process_group()


def test_ranks_train_as_without_memfit_and_each_writes_its_own_plot(tmp_path):
    multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    names = sorted(file.name for file in (tmp_path / "plots").iterdir())
    assert names == ["memfit-frontier-rank0.svg", "memfit-frontier-rank1.svg"]
