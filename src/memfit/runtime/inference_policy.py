"""Keeps the budget in a call without gradients that comes between a step's two passes.

Preference training makes one for its reference model. It saves nothing, but its operators may be
too large beside the waiting step. It is then captured too, and runs in slices where it must.
"""

import math
from collections.abc import Sequence

import torch

from memfit.execution.eager_segment import SegmentRecorder
from memfit.runtime.step import Step
from memfit.scheduling.programs import CallPlan
from memfit.scheduling.trace import EagerCall, GraphCall, Trace

_COPIES = 6
"""Plain PyTorch is taken to hold this many of the largest activation at once."""


def plain_bytes(waiting: Step, arguments: Sequence[object]) -> int:
    """Guesses what the call takes in plain PyTorch, from the waiting step and the two batches."""
    own = max((t.numel() for t in arguments if torch.is_tensor(t) and not t.is_nested), default=0)
    theirs = max(map(math.prod, waiting.signature.shapes), default=0)
    largest_bytes = waiting.trace.largest_activation_bytes if waiting.trace else 0
    largest_bytes = max([largest_bytes, *waiting.interceptor.deferred_sizes])
    return _COPIES * largest_bytes * own // max(theirs, 1)


class InferencePolicy:
    """Gives each graph the largest slices that fit. If none do, the waiting step is evicted."""

    is_first = False

    def __init__(self, waiting: Step) -> None:
        self._waiting = waiting

    def plan_graph(self, index: int, call: GraphCall, whole: Trace | None) -> CallPlan:
        plans, room_bytes = self._waiting.history.scheduler.minimal_plans, self._waiting.free_bytes
        if plans.within(call.joint, room_bytes, room_bytes).forward_bytes > room_bytes:
            self._waiting.free_activations()
            room_bytes = self._waiting.free_bytes
        # What it takes is measured, and later plans leave that free. So it aims at half.
        return plans.within(call.joint, room_bytes // 2, room_bytes)

    def plan_segment(self, index: int) -> bool:
        return True

    def segment_grew(
        self, segment: SegmentRecorder, workspace_bytes: int, is_certain: bool = False
    ) -> None:
        """Uncaptured operators run as they are, and are measured with the waiting step."""

    def segment_closed(self, index: int, call: EagerCall) -> None:
        """No plan expects anything of it."""

    def will_change(self, tensor: torch.Tensor) -> None:
        self._waiting.interceptor.copy_checkpoints_on(tensor)
