"""Works out what `fit` would do with the step, using the real capture and planner on fakes."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from memfit._torch import modes
from memfit._torch.distributed import Sharding
from memfit._torch.dynamo import Capturer
from memfit.compiler.costs.model import Costs
from memfit.device.lookup import CPU
from memfit.execution import dynamo_backend, interceptor
from memfit.execution.by_block import BlockCapturer
from memfit.execution.dry_run import ForwardRun, dry_runs_of
from memfit.forecast.capacity import Capacity
from memfit.forecast.constant_folding import ConstantFolder
from memfit.forecast.depth import at_borders
from memfit.forecast.fake_step import FakeStep, cannot_follow
from memfit.forecast.fakes import restored
from memfit.forecast.repeats import Curve, Repeat
from memfit.forecast.unfitted import GUESSED, quiet
from memfit.planner.frontier import Point
from memfit.planner.graph import Link
from memfit.report.plan import Plan
from memfit.scheduling.baseline import MARGIN_BYTES, Baseline, Streaming
from memfit.scheduling.floor import Floors
from memfit.scheduling.fragmentation import highest_served
from memfit.scheduling.loop_behaviour import expected_behaviours
from memfit.scheduling.min_bytes import Evidence, min_bytes_of
from memfit.scheduling.movable import HostSide
from memfit.scheduling.notes import Note, NoteKind
from memfit.scheduling.residency import Residency
from memfit.scheduling.scheduler import Scheduler
from memfit.scheduling.step_graph import StepGraph
from memfit.scheduling.summary import StepOutcome, summarize
from memfit.scheduling.variants import Problem
from memfit.training.discovery import parameters_of
from memfit.training.optimizer_memory import Optimizers

_OMITTED = NoteKind.UNMEASURED, NoteKind.OFFLOADING
"""A forecast never measures operators, and it has a verdict of its own on offloading."""


class PlannedStep:
    """The step as `fit` would plan it.

    It assumes a loop that drops the model's outputs early, and does not accumulate gradients.
    """

    def __init__(self, fake_step: FakeStep) -> None:
        self._modules, self.cuts, self.costs = (
            fake_step.modules,
            fake_step.cuts,
            Costs(CPU, "model"),
        )
        self.scheduler = Scheduler(self.costs, "eager", "anneal")
        self._dry_run, live_bytes = _dry_run(fake_step, self.scheduler)
        self.trace, self.uncertainty = self._dry_run.trace, self._dry_run.uncertainty
        live_bytes += sum(tensor.nbytes for tensor in (*fake_step.resident, *fake_step.inputs))
        if fake_step.shards:
            # When `fit` counts its baseline, the outermost unit is gathered, and the all-gather's
            # buffer is still alive.
            live_bytes += 2 * sum(tensor.nbytes for tensor in fake_step.shards.outermost)
        _mark_gradients_as_counted(fake_step)
        device_backend = self.costs.device_backend
        live_bytes = device_backend.block_bytes(live_bytes) + device_backend.library_bytes
        optimizers = Optimizers(fake_step.optimizers, is_unchecked=False)
        sharding = fake_step.shards.allowance() if fake_step.shards else Sharding(())
        self.baseline = Baseline.of(CPU, live_bytes, 0, optimizers, sharding)
        self.behaviour = expected_behaviours(self.trace, self.baseline)[-1]
        self.link: Link | None = None
        self.residency = Residency()

    def with_host(self, link: Link, optimizer_bytes: int, is_thorough: bool = True) -> Self:
        """Returns the step with a host, and with this much for the optimizer's step."""
        if (link, optimizer_bytes) == (self.link, self.behaviour.optimizer_bytes):
            return self
        other = copy.copy(self)
        other.link = link
        other.behaviour = dataclasses.replace(self.behaviour, optimizer_bytes=optimizer_bytes)
        other._use(link, is_thorough)
        return other

    def _use(self, link: Link, is_thorough: bool) -> None:
        self.scheduler = Scheduler(self.costs, "eager", "anneal")
        self.scheduler.host = HostSide(link)

    def with_residency(self, residency: Residency, streaming: Streaming) -> Self:
        """Returns the step with these weights and this state on the host."""
        other = copy.copy(self)
        live_bytes = self.baseline.live_bytes - streaming.away_bytes - streaming.window_bytes
        other.baseline = dataclasses.replace(
            self.baseline, live_bytes=live_bytes, streaming=streaming
        )
        other.residency = residency
        return other

    @property
    def fixed_bytes(self) -> int:
        """What a budget must cover beside the planner's graph: the baseline and a margin."""
        return self.baseline.base_bytes + MARGIN_BYTES

    @property
    def problem(self) -> Problem:
        return self.scheduler.problem(self.trace, self.behaviour, 0)

    @property
    def pass_seconds(self) -> tuple[float, float]:
        """The time of the plain forward pass, and of the backward pass."""
        step = self.problem.step
        forward = sum(op.cost_seconds for op in step.graph.operators[: step.backward_start])
        return forward, step.graph.cost_seconds - forward

    def points(self) -> list[Point]:
        """The frontier above `fixed_bytes`, by falling peak."""
        return self.problem.points()

    @property
    def _floors(self) -> Floors:
        is_ahead = self.link is not None or self.scheduler.can_plan_ahead(self.trace)
        minimal_bytes = None if is_ahead else self._dry_run.minimal_bytes
        return Floors(self.scheduler, self.trace, self.baseline, 0, minimal_bytes)

    @property
    def floor_bytes(self) -> int:
        """The least budget for the loop behaviour that is assumed."""
        return self._floors.of(self.behaviour).peak_bytes + MARGIN_BYTES

    def min_bytes(self) -> int:
        """The least budget that also allows for gradient accumulation and for kept outputs."""
        nbytes = min_bytes_of(self._floors, self.behaviour, self.uncertainty, Evidence())
        return max(nbytes + self._untraced_bytes(), self.floor_bytes)

    def _untraced_bytes(self) -> int:
        return 0

    def budget_in(self, capacity: Capacity) -> int | None:
        """Returns the highest budget whose plan the allocator serves, or None if there is none."""
        most_bytes = (capacity.limit_bytes or 0) - self.fixed_bytes
        if most_bytes < self.behaviour.optimizer_bytes:
            return None  # Not even the optimizer's step fits, so there is no need to search.
        if most_bytes < (least_bytes := self.floor_bytes - self.fixed_bytes):
            return None
        serves = capacity.beside(-self.baseline.streaming.away_bytes).serves_fitted
        served_bytes = highest_served(
            self.problem,
            most_bytes,
            least_bytes,
            lambda it: serves(it.step.graph, it.schedule.order, it.schedule.transfers),
        )
        return None if served_bytes is None else self.fixed_bytes + served_bytes

    def plan(self, budget_bytes: int) -> Plan:
        notes = (Note(NoteKind.ALLOWANCE, GUESSED),) if self._dry_run.has_guessed else ()
        behaviour, minimal_bytes = self.problem.behaviour, self._floors.minimal_bytes
        step = StepOutcome(self.trace, behaviour, self.baseline, budget_bytes, minimal_bytes, notes)
        return summarize(self.scheduler, step, self._modules, omitted=_OMITTED)

    def repeats_in(self, step: StepGraph, order: Sequence[int]) -> Sequence[Repeat]:
        return ()

    def lowest_bytes(self, curve: Curve, factor: float) -> int:
        """The peak of a lean order whose sizes have grown by this factor."""
        return curve.peak_bytes()


def _dry_run(fake_step: FakeStep, scheduler: Scheduler) -> tuple[ForwardRun, int]:
    """Captures the step on fakes. Also returns the peak bytes of the folded constants.

    The interceptor does not see those constants, so the caller has to add them.
    """
    errors: list[Exception] = []
    folder = ConstantFolder(fake_step.inputs, lambda target, args, kwargs: target(*args, **kwargs))
    model = fake_step.model
    root, function = (model, model.forward) if isinstance(model, nn.Module) else (None, model)
    # A new backend function keeps Dynamo from reusing a graph that it cached for another device.
    compiled: Any = Capturer(lambda graph, inputs: dynamo_backend.backend(graph, inputs))
    if fake_step.cuts:
        stacks = [cut.stack for cut in fake_step.cuts]
        by_block = BlockCapturer(compiled, expects_other_lengths=False)
        compiled = functools.partial(by_block, stacks, root, signature=None)

    def run() -> Any:
        try:
            with modes.Watcher(folder.dispatch):
                return compiled(function, fake_step.args, fake_step.kwargs)
        except Exception as error:
            errors.append(error)
            raise

    with restored(fake_step.all_modules), quiet():
        if fake_step.shards and not fake_step.cuts:
            fake_step.shards.end_graphs_at_units()
        at_borders(fake_step.cuts, _enter, _leave)
        runs = dry_runs_of(run, scheduler, fake_step.all_modules)
        complete = [dry_run for dry_run in runs if dry_run.is_complete]
    if not complete:
        raise cannot_follow(errors[0]) from errors[0]
    return max(complete, key=lambda r: (len(r.trace.calls), r.minimal_bytes)), folder.peak_bytes


def _enter(block: int) -> None:
    if active := interceptor.active():
        active.cross_border(block, is_entry=True)


def _leave(block: int, _: object) -> None:
    if active := interceptor.active():
        active.cross_border(block, is_entry=False)


def _mark_gradients_as_counted(fake_step: FakeStep) -> None:
    """Gives a gradient to the parameters for which the optimizer's needs must not include one.

    FSDP2's allowance counts the gradients of shards, and a sample those of the blocks left out.
    """
    left_out = (parameter for cut in fake_step.cuts for parameter, _ in cut.twins())
    every = (p for optimizer in fake_step.optimizers for p in parameters_of(optimizer))
    with fake_step.fakes.mode:
        for parameter in every if fake_step.shards else left_out:
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
