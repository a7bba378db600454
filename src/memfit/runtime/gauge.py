"""The measured peak of a step, for the demo and the benchmarks."""

import gc
from collections.abc import Callable

import torch

from memfit._torch.meter import metered
from memfit.runtime.census import live_bytes


def peak_bytes(device: torch.device, step: Callable[[], object]) -> int:
    """On CUDA this resets the allocator's peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    before_bytes = live_bytes(device)
    _, added_bytes = metered(device, step)
    if added_bytes is None:
        raise RuntimeError(
            "The peak cannot be measured while another profiler runs. Stop that first."
        )
    return before_bytes + added_bytes
