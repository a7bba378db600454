"""Ratios of time that survive a noisy machine."""

import statistics
import time

import torch


def _seconds(call):
    if not torch.cuda.is_available():
        start = time.process_time()
        call()
        return time.process_time() - start
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def ratios_to_first(calls, rounds):
    """Runs the calls in turn. Gives, by name, the median of each round's ratio to the first."""
    names = list(calls)
    ratios = {name: [] for name in names}
    for number in range(rounds):
        seconds = {name: _seconds(calls[name]) for name in names[:: -1 if number % 2 else 1]}
        for name in names:
            ratios[name].append(seconds[name] / seconds[names[0]])
    return {name: statistics.median(own) for name, own in ratios.items()}
