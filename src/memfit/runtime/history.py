"""What a fitted model remembers from one step to the next."""

import dataclasses
import gc
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachetools import LRUCache
from torch import nn

from memfit._torch.distributed import Sharding
from memfit.execution.storages import StorageTracker
from memfit.report.plan import Plan
from memfit.runtime.corrections import Corrections
from memfit.runtime.offloader import Offloader
from memfit.runtime.signature import Signature
from memfit.scheduling.baseline import MARGIN_BYTES, Baseline
from memfit.scheduling.budget import Budget
from memfit.scheduling.fragmentation import Reservations
from memfit.scheduling.loop_behaviour import LoopBehaviour, expected_behaviours
from memfit.scheduling.plain import plain_peak_bytes
from memfit.scheduling.scheduler import Scheduler
from memfit.scheduling.summary import StepOutcome, summarize
from memfit.scheduling.trace import Trace
from memfit.training.blocks import Stack
from memfit.training.optimizer_memory import Optimizers

_SIGNATURES_REMEMBERED = 256
_RANGE = 0.8
"""A plan serves batches with at least this share of its activations. Smaller ones get their own."""
_COMPILED_RANGE = 0.4
"""The same for Inductor, where a new plan takes a new compile."""
_PROOFS = 2
"""A kind of step is measured until it has kept its budget this often, with no new correction."""
_MEASURING_SHARE = 0.0025
"""After that, measuring may take this share of the time."""


Kind = tuple[Signature, object, int]
"""A kind of step: its signature, the way in which it runs, such as `PLAIN` or a plan's peak, and a
hash of all the ways that came before it since the watch began."""
PLAIN = "plain"


@dataclass
class KnownStep:
    """What the last call with one signature did."""

    outcome: StepOutcome
    has_completed: bool
    """Whether any call with this signature has reached the end of a backward pass."""
    stacks: list[Stack] = dataclasses.field(default_factory=list)
    """What it captured block by block."""


class StepHistory:
    """Holds the traces, the measurements and the cached plans of one model on one device."""

    def __init__(
        self,
        budget: Budget,
        optimizers: Optimizers,
        scheduler: Scheduler,
        offload: str,
        offloader: Offloader | None,
    ) -> None:
        self.offload, self.offloader = offload, offloader
        self.batches = 1
        """The most calls that have come between two steps of the optimizer."""
        self.budget, self.optimizers, self.scheduler = budget, optimizers, scheduler
        self.device = scheduler.costs.device
        self.device_backend = scheduler.costs.device_backend
        self.reservations = Reservations(self.device_backend)
        self.known = LRUCache[Signature, KnownStep](_SIGNATURES_REMEMBERED)
        self.last_step: StepOutcome | None = None
        self.last_signature: Signature | None = None
        """The signature of `last_step`."""
        self.last_storages: StorageTracker | None = None
        """The storages of the last completed step, some of which the loop may still hold."""
        self.corrections = Corrections()
        self.measured_peak_bytes: int | None = None
        self.plain_peaks = LRUCache[Signature, int](_SIGNATURES_REMEMBERED)
        """What steps took above their baseline when they ran as plain PyTorch."""
        self.plain_held = LRUCache[Signature, int](_SIGNATURES_REMEMBERED)
        """What such steps held for their backward pass, where the device's count cannot see it."""
        self.avoided_bytes = LRUCache[Signature, int](_SIGNATURES_REMEMBERED)
        """What plain PyTorch would have added to a step, for the outputs that were deferred."""
        self.company = LRUCache[Signature, list[tuple[StepHistory, Signature]]](
            _SIGNATURES_REMEMBERED
        )
        """All the calls, of any fitted model, that last shared a backward pass with such a call."""
        self._proofs = LRUCache[Kind, int](4 * _SIGNATURES_REMEMBERED)
        self._next_measurement = 0.0
        # A ratio counts from the lowest floor there is, and Inductor fuses across blocks.
        self.may_go_by_block = budget.ratio is None and scheduler.backend == "eager"
        self._behaviours: dict[object, LoopBehaviour] = {}

    def measure_baseline(self, sharding: Sharding, unseen_bytes: int) -> Baseline:
        """Also turns the budget "auto" into bytes, the first time."""
        if self.last_step is None:
            gc.collect()  # Loading a model tends to leave tensors in reference cycles.
        stale_bytes = self.last_storages.held_bytes if self.last_storages else 0
        live_bytes = self.device_backend.allocated_bytes() + unseen_bytes
        self.budget = self.budget.with_auto_in_bytes(self.device_backend, live_bytes)
        baseline = Baseline.of(self.device, live_bytes, stale_bytes, self.optimizers, sharding)
        if self.offloader is None:
            return baseline
        self.scheduler.host = self.offloader.host_side()
        return dataclasses.replace(baseline, streaming=self.offloader.streaming(self.batches))

    @property
    def streams_weights(self) -> bool:
        """Whether hooks on the blocks may bring their weights, which no graph can span."""
        return self.offloader is not None and self.offloader.weights is not None

    def free_bytes(self, budget_bytes: int) -> int:
        return budget_bytes - self.device_backend.allocated_bytes() - MARGIN_BYTES

    def has_completed(self, signature: Signature) -> bool:
        known = self.step_like(signature)
        return known is not None and known.has_completed

    def step_like(self, signature: Signature) -> KnownStep | None:
        return self.known.get(signature.of_trace)

    def nearest_completed(self, signature: Signature) -> tuple[Signature, float] | None:
        """Finds the smallest completed step that is no smaller than this, or else the largest.

        It also returns the factor by which this step is larger.
        """
        if self.has_completed(signature):
            return signature, 1
        others = [other for other, known in self.known.items() if known.has_completed]
        # Once Dynamo has a graph with symbolic sizes, it no longer uses one for a single size.
        alike = (own for own in others if own.context == signature.context)
        others = [own for own in alike if self.known[own].outcome.trace.has_symbols] or others
        ranked = ((signature.growth_from(own), own.growth_from(signature), own) for own in others)
        growth, _, nearest = min(ranked, key=lambda row: row[:2], default=(math.inf, 0, signature))
        if growth == math.inf:
            return None
        return nearest._replace(has_gradients=signature.has_gradients), growth

    def covering(self, signature: Signature) -> Signature:
        """Returns the signature whose plan a call should follow: its own, or a larger one's."""
        if self.step_like(signature) or self.budget.ratio is not None:
            return signature
        nearest, growth = self.nearest_completed(signature) or (signature, 1)
        return (
            nearest if growth == 1 and nearest.is_captured == signature.is_captured else signature
        )

    def note_forward(self, signature: Signature, outcome: StepOutcome, stacks: list[Stack]) -> None:
        self.last_step, self.last_storages, self.last_signature = outcome, None, signature
        trace, planned = outcome.trace, outcome.plan and outcome.plan.problem.trace
        is_resized = planned and self.covering(signature) != signature
        if planned and is_resized and self._is_in_range(outcome, planned):
            return
        if planned and planned.activation_bytes == trace.activation_bytes:
            trace = planned  # They may differ in how long garbage has lived.
        unplanned = outcome._replace(trace=trace, plan=None, reservation=None)
        self.known[signature.of_trace] = KnownStep(unplanned, self.has_completed(signature), stacks)

    def _is_in_range(self, outcome: StepOutcome, planned: Trace) -> bool:
        """Whether a plan of its own would gain little, and it could not be a plain step either."""
        own_bytes, planned_bytes = outcome.trace.activation_bytes, planned.activation_bytes
        headroom_bytes = outcome.baseline.headroom_bytes(outcome.budget_bytes)
        if self.scheduler.backend == "inductor":
            return planned.is_symbolic and own_bytes >= _COMPILED_RANGE * planned_bytes
        is_near = own_bytes >= _RANGE * planned_bytes
        return is_near and not own_bytes <= headroom_bytes < planned_bytes

    def capture_whole(self) -> None:
        """Stops capturing block by block, and forgets the steps that were."""
        self.may_go_by_block = False
        for signature in [own for own, known in self.known.items() if known.stacks]:
            del self.known[signature]

    def note_backward(
        self, signature: Signature, storages: StorageTracker, budget_bytes: int
    ) -> None:
        if self.last_step and self.last_step.budget_bytes < budget_bytes:  # A ratio has grown.
            self.last_step = self.last_step._replace(budget_bytes=budget_bytes)
        if known := self.step_like(signature):
            known.has_completed = True
        self.last_storages = storages
        self.optimizers.note_idle_parameters()

    def note_behaviour(self, trace: Trace, behaviour: LoopBehaviour) -> None:
        self._behaviours[trace.outline] = behaviour

    def behaviours(
        self, trace: Trace, baseline: Baseline, is_hopeful: bool = False
    ) -> list[LoopBehaviour]:
        measured = self.corrections.of(trace, is_hopeful)
        expected = expected_behaviours(trace, baseline, self._behaviours.get(trace.outline))
        found = [dataclasses.replace(b, measured=measured, is_hopeful=is_hopeful) for b in expected]
        return [behaviour.with_free_loss() for behaviour in found] if is_hopeful else found

    def is_proven(self, kind: Kind) -> bool:
        return self._proofs.get(kind, 0) >= _PROOFS

    def needs_measuring(self, kind: Kind) -> bool:
        return not self.is_proven(kind) or time.monotonic() > self._next_measurement

    def note_measured(self, kinds: Iterable[Kind], is_proof: bool, cost_seconds: float) -> None:
        for kind in set(kinds):
            # A plain step has no plan that could change, so one proof is enough.
            proofs = self._proofs.get(kind, 0) + (_PROOFS if kind[1] == PLAIN else 1)
            self._proofs[kind] = proofs if is_proof else 0
        self._next_measurement = time.monotonic() + cost_seconds / _MEASURING_SHARE

    def note_plain_peak(self, signature: Signature, nbytes: int) -> None:
        """A smaller batch is measured under a larger one's signature, so the figure only rises."""
        self.plain_peaks[signature] = max(self.plain_peaks.get(signature, 0), nbytes)

    def summary(self, modules: Sequence[nn.Module]) -> Plan:
        """Describes the latest step."""
        outcome = self.last_step
        assert outcome is not None
        plan = summarize(self.scheduler, outcome, modules, (), self.measured_peak_bytes)
        plan = self._with_offloaded(plan, modules)
        # A captured graph frees its tensors sooner than eager code, even with nothing recomputed.
        if outcome.plain_bytes is None:
            trace = outcome.plan.problem.trace if outcome.plan else outcome.trace
            own_bytes = plain_peak_bytes(trace, outcome.behaviour, self.scheduler.costs)
            if own_bytes is not None:
                like = self.last_signature and self.covering(self.last_signature).of_trace
                own_bytes += self.avoided_bytes.get(like, 0) if like else 0
                own_bytes += outcome.baseline.base_bytes + outcome.baseline.streaming.away_bytes
                return dataclasses.replace(plan, unfitted_bytes=own_bytes)
        return plan

    def _with_offloaded(self, plan: Plan, modules: Sequence[nn.Module]) -> Plan:
        if self.offloader is None:
            idle = f'offload="{self.offload}" does nothing on the CPU, whose memory is the host\'s'
            return (
                dataclasses.replace(plan, notes=(*plan.notes, idle))
                if self.offload != "none"
                else plan
            )
        rows = sorted((*plan.offloaded, *self.offloader.rows(modules)), key=lambda row: -row.nbytes)
        return dataclasses.replace(
            plan,
            offload=self.offload,
            offloaded=tuple(rows),
            host_bytes=self.offloader.host.pinned_bytes,
            notes=(*plan.notes, *self.offloader.notes()),
        )

    def note_plain(self, signature: Signature, outcome: StepOutcome, held: StorageTracker) -> None:
        self.last_step, self.last_storages, self.last_signature = outcome, held, signature
