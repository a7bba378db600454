"""Decides, between steps, which weights and how much optimizer state are on the host.

A first step knows nothing, so it takes things as they lie, and has everything leave only if it does
not fit. Once its trace is known, what fits comes back. After that things only ever leave, since a
loop that takes turns between long and short batches must not move its model each time.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn

from memfit.device.lookup import backend_of, indexed
from memfit.runtime.history import StepHistory
from memfit.runtime.offloader import Offloader
from memfit.runtime.signature import Signature
from memfit.runtime.step import Step
from memfit.scheduling.baseline import Baseline
from memfit.scheduling.residency import Residency, Tradeoff, cheapest
from memfit.scheduling.variants import Problem
from memfit.training.optimizer_memory import Optimizers


class OffloadPolicy:
    """Belongs to one fitted model, and has an `Offloader` while that is on a device with a host."""

    def __init__(self, borrowed: Offloader | None = None) -> None:
        self.offloader: Offloader | None = None
        self.configure("none", None, None)
        self.offloader, self._is_borrowed = borrowed, borrowed is not None

    def configure(self, offload: str, host_budget: int | None, device: str | None) -> None:
        """What is on the host stays there, if the new options allow for that."""
        own = self.offloader
        if own and (offload, own.moves_all, own.host_budget) != ("all", True, host_budget):
            self.close()
        self._offload, self._host_budget, self._device = offload, host_budget, device
        self._history: Callable[[], StepHistory | None] = lambda: None
        self._least, self._decided = Residency(), list[Signature]()
        self._calls, self._has_given_way = 0, False

    def borrowed(self) -> "OffloadPolicy":
        """Returns a policy that uses the same host memory, and moves no weight and no state."""
        other = OffloadPolicy(self.offloader)
        if self.offloader is None and self._offload != "none":
            other.configure("activations", self._host_budget, None)
        return other

    def attach(
        self, device: torch.device, modules: Sequence[nn.Module], optimizers: Optimizers
    ) -> None:
        if self._is_borrowed or self._offload == "none":
            return
        if self._device and self.offloader is None:
            device = indexed(self._device)
        if self.offloader and self.offloader.device != device:
            self.close()
        if self.offloader is None and backend_of(device).link_bytes_per_second:
            self.offloader = Offloader(device, self._host_budget, self._offload == "all")
            self.offloader.before_optimizer_step = self._before_optimizer_step
        if self.offloader:
            self.offloader.attach(modules, optimizers, moves_in=self._device is not None)

    def close(self) -> None:
        offloader, self.offloader = self.offloader, None
        if offloader and not self._is_borrowed:
            offloader.close()

    def before_step(self, step: Step) -> bool:
        """Says whether anything has moved, which outdates the step's baseline."""
        if self._is_borrowed or not (self.offloader and self.offloader.moves_all):
            return False
        history, known = step.history, step.history.step_like(step.like)
        self._history, self._calls, self._has_given_way = (
            weakref.ref(history),
            self._calls + 1,
            False,
        )
        history.batches = max(history.batches, self._calls)
        if known is None or not known.has_completed:
            ratio = history.budget.ratio
            is_tight = step.headroom_bytes <= 0 if ratio is None else ratio < 1
            return is_tight and self.can_offload_more and self.offload_more()
        if any(_covers(other, step.like) for other in self._decided):
            return False
        trace = known.outcome.trace
        problem = history.scheduler.problem(trace, step.behaviours(trace)[0], step.trial_bytes)
        budget_bytes = history.budget.nbytes or known.outcome.budget_bytes
        return self._decide(step.like, problem, step.baseline, budget_bytes, history.batches)

    @property
    def can_offload_more(self) -> bool:
        own = None if self._is_borrowed or self._has_given_way else self.offloader
        return own is not None and own.moves_all and own.residency != own.choices().all

    def offload_more(self) -> bool:
        """Has everything leave, and says whether anything has."""
        assert self.offloader is not None
        self._has_given_way = True
        return self.offloader.settle(self.offloader.choices().all)

    def _before_optimizer_step(self) -> None:
        """Without accumulation, the state is made before any step starts with a known trace."""
        history, self._calls = self._history(), 0
        if history and (last := history.last_step) and history.last_signature and not self._decided:
            problem = history.scheduler.problem(last.trace, last.behaviour, 0)
            self._decide(history.last_signature, problem, last.baseline, last.budget_bytes, 1)

    def _decide(
        self,
        signature: Signature,
        problem: Problem,
        baseline: Baseline,
        budget_bytes: int,
        batches: int,
    ) -> bool:
        assert self.offloader is not None
        headroom_bytes = baseline.headroom_bytes(budget_bytes) - baseline.streaming.away_bytes
        choices = self.offloader.choices()
        self._least = cheapest(Tradeoff.of(problem), headroom_bytes, choices, self._least, batches)
        self._decided.append(signature)
        return self.offloader.settle(self._least)


def _covers(decided: Signature, signature: Signature) -> bool:
    return signature.growth_from(decided) == 1 and decided.has_gradients >= signature.has_gradients
