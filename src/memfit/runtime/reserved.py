"""For the budget "auto": lowers it until a model of the device's allocator serves the plan."""

import functools
from collections.abc import Callable

import torch

from memfit._torch import cuda_history
from memfit.allocator.model import Allocator, Settings
from memfit.allocator.replay import allocator_like
from memfit.allocator.schedules import serves
from memfit.compiler.ir import requested_bytes
from memfit.formats.snapshot_file import log_of
from memfit.runtime.budget import cuda_capacity_bytes
from memfit.runtime.problem import Problem
from memfit.timeline.timeline import timelines_of

_STEP = 0.01
KEPT_FROM_PYTORCH = 0.02
"""Of the capacity: kernels, NCCL and the driver take memory that is not the allocator's."""


def has_cache(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def allocator_now(device: torch.device) -> Callable[[], Allocator]:
    """Makes models of the allocator as it stands."""
    snapshot = cuda_history.snapshot()
    segments = [it for it in snapshot["segments"] if it["device"] == (device.index or 0)]
    capacity_bytes = int(cuda_capacity_bytes(device) * (1 - KEPT_FROM_PYTORCH))
    if not segments:
        return lambda: Allocator(Settings(capacity_bytes))
    state = {"segments": segments, "allocator_settings": snapshot.get("allocator_settings")}
    [timeline] = timelines_of({"": log_of(state, 2**62)})
    return functools.partial(allocator_like, timeline, capacity_bytes)


def served_bytes(
    problem: Problem, device: torch.device, room_bytes: int, lasting_bytes: int
) -> int:
    """The most room, up to `room_bytes`, whose plan is served; if none is, the least there is."""
    make = allocator_now(device)
    requested = functools.partial(requested_bytes, device=device)
    while route := problem.route(room_bytes):
        if serves(make(), route.step.graph, route.schedule.order, lasting_bytes, requested):
            break
        lower_bytes = int(route.peak_bytes * (1 - _STEP))
        if not problem.fits(lower_bytes):
            return problem.leanest.peak_bytes
        room_bytes = lower_bytes
    return room_bytes
