"""Peak and time of a training step: plain, with PyTorch's two ways to recompute, and fitted."""

import argparse
import functools

import torch
import torch._functorch.config
from timing import ratios_to_first
from torch.utils.checkpoint import checkpoint
from workloads import MAKERS, workload

import memfit
from memfit.runtime.gauge import peak_bytes


def checkpointed(work):
    def loss():
        for block in work.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        try:
            return work.loss()
        finally:
            for block in work.blocks:
                del block.forward

    return loss


def with_saved_ratio(work, ratio):
    compiled = torch.compile(work.loss, backend="aot_eager")
    return torch._functorch.config.patch(activation_memory_budget=ratio)(compiled)


def compare(name, rounds):
    work, steps, peaks = workload(name), {}, {}

    def add(label, loss):
        steps[label] = functools.partial(work.step, loss)
        for _ in range(3):
            steps[label]()
        peaks[label] = peak_bytes(work.device, steps[label])
        return peaks[label]

    add("plain", work.loss)
    add("budget 0.2", with_saved_ratio(work, 0.2))
    blocks_bytes = add("checkpointing", checkpointed(work))
    for label, budget in (("memfit", blocks_bytes), ("floor", 0.0)):
        add(label, memfit.fit(work.loss, budget, optimizer=work.optimizer))
    ratios = ratios_to_first(steps, rounds)
    return [f"{peaks[label] / 2**20:.0f} MiB, {ratios[label]:.2f}x" for label in steps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MAKERS), help=", ".join(MAKERS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Model | Plain | `activation_memory_budget=0.2` | Checkpointing each block "
        "| memfit at that peak | memfit at `0.0` |\n|---|---|---|---|---|---|"
    )
    for name in args.models:
        print(f"| {' | '.join([name, *compare(name, args.rounds)])} |", flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
