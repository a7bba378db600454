"""The most memory that a call holds at once, beyond what was alive before it."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import autograd

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def metered(device: torch.device, call: Callable[[], T]) -> tuple[T, int | None]:
    """Runs `call` once, on this thread. The peak is None where no meter is to be had."""
    if device.type == "cuda":
        return _on_cuda(device, call)
    if device.type != "cpu" or autograd._profiler_enabled():
        return call(), None
    # The legacy profiler starts in microseconds, belongs to one thread and needs no compiler.
    extras = torch._C._profiler._ExperimentalConfig()
    state = torch._C._profiler.ProfilerState.CPU
    config = torch._C._profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    try:
        autograd._enable_profiler_legacy(config)
    except (AttributeError, RuntimeError):
        return call(), None
    try:
        result = call()
    finally:
        threads = autograd._disable_profiler_legacy()
    changes = ([event.cpu_memory_usage() for event in events] for events in threads)
    return result, sum(max(itertools.accumulate(own, initial=0)) for own in changes)


def metered_aside(device: torch.device, call: Callable[[], T]) -> tuple[T, int | None]:
    """Like `metered`, but on another thread if the user's profiler is running on this one."""
    if device.type != "cpu" or not autograd._profiler_enabled():
        return metered(device, call)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(metered, device, call).result()


def _on_cuda(device: torch.device, call: Callable[[], T]) -> tuple[T, int]:
    """An upper bound, since resetting the peak would spoil the user's own measurements."""
    before = torch.cuda.memory_stats(device)
    result = call()
    after = torch.cuda.memory_stats(device)
    total = after["allocated_bytes.all.allocated"] - before["allocated_bytes.all.allocated"]
    highest = after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"]
    return result, min(total, highest)
