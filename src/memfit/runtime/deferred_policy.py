"""Keeps the budget while a program reads a step's deferred outputs, during the step or after it."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memfit.errors import BudgetWarning
from memfit.execution import interceptor
from memfit.runtime.step import Phase, Step
from memfit.scheduling.trace import LEAST_DEFERRED_ROWS
from memfit.sizes import format_size
from memfit.training.discovery import holds_any

_ROWS, _MOST_SLICES, _LEAST_SLICES = 256, 32, 4
"""A slice has that many rows if there is room, within these bounds on the number of slices."""


class DeferredPolicy:
    """A step as an `OwningStep`. A deferred tensor keeps this alive, but not the step."""

    def __init__(self, step: Step) -> None:
        self._step, self._history, self._storages = weakref.ref(step), step.history, step.storages
        self._signature, self._avoided_bytes = step.like.of_trace, 0
        self.has_gone_backward = False

    @property
    def is_waiting(self) -> bool:
        step = self._step()
        return step is not None and (step.is_in_forward or step.phase is Phase.WAITING)

    def rows_at_once(self, rows: int, row_bytes: int, fixed_bytes: int) -> int:
        least = min(rows, LEAST_DEFERRED_ROWS)
        wanted = max(min(_ROWS, rows // _LEAST_SLICES), rows // _MOST_SLICES, least)
        needed_bytes, step = fixed_bytes + least * row_bytes, self._step()
        if self._history.budget.ratio is not None:
            if step and not step.is_in_forward:
                step.grow_ratio_budget(needed_bytes - step.free_bytes)
            return max(least, 1)
        budget_bytes = self._history.budget.limit_bytes
        if needed_bytes > (free_bytes := self._history.free_bytes(budget_bytes)):
            if step:
                step.free_activations()
            if needed_bytes > (free_bytes := self._history.free_bytes(budget_bytes)):
                self._warn(needed_bytes - free_bytes, fixed_bytes)
        # What a slice takes is measured, and later plans leave that free. So it takes only half.
        fitting = (free_bytes - fixed_bytes) // 2 // max(row_bytes, 1)
        return max(min(wanted, fitting), least, 1)

    def run(self, work: Callable[[], Any], inputs: Sequence[torch.Tensor], peak_bytes: int) -> Any:
        return interceptor.run_as_one(work, inputs, peak_bytes)

    def note_avoided(self, nbytes: int) -> None:
        self._avoided_bytes += nbytes
        known = self._history.avoided_bytes
        known[self._signature] = max(known.get(self._signature, 0), self._avoided_bytes)

    def starts_backward(self, weight: torch.Tensor) -> bool:
        self.has_gone_backward = True
        optimizers = self._history.optimizers
        is_stepped = any(holds_any(optimizer, [weight]) for optimizer in optimizers.alive())
        return weight.requires_grad and (bool(optimizers.in_backward()) or not is_stepped)

    def holds(self, tensor: torch.Tensor) -> None:
        if not self.is_waiting:  # Otherwise the backward pass is about to count it as the loop's.
            self._storages.add_held(tensor)

    def _warn(self, over_bytes: int, fixed_bytes: int) -> None:
        step = self._step()
        if step and (step.is_in_forward or step.watched.has_warned):
            return  # The forward pass is refused, or the warning has been given.
        if step:
            step.watched.has_warned = True
        warnings.warn(
            f"This use of the model's logits takes {format_size(fixed_bytes)} at once, and goes "
            f"about {format_size(over_bytes)} over the budget. Losses, argmax, topk, gather and "
            "sums over the last dimension run in slices, and any other use makes them whole.",
            BudgetWarning,
            stacklevel=2,
        )
