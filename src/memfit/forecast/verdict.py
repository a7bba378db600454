"""Combines the plain step, the plans and the largest sizes into a `Forecast`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from memfit.device.lookup import CPU, backend_of
from memfit.errors import CannotPlanError
from memfit.forecast.capacity import Capacity
from memfit.forecast.checkpointing import turn_on_checkpointing
from memfit.forecast.deep_step import DeepStep
from memfit.forecast.depth import cuts_of, shortened
from memfit.forecast.fake_step import FakeStep
from memfit.forecast.fakes import restored
from memfit.forecast.largest import Largest, largest_sizes
from memfit.forecast.lifetimes import Lifetimes
from memfit.forecast.offloaded import Offloading, Request, frozen_block_sizes
from memfit.forecast.planned import PlannedStep
from memfit.forecast.targets import Target
from memfit.forecast.unfitted import follow, quiet
from memfit.forecast.unrolling import unrolled
from memfit.report.forecast import Forecast, Verdict
from memfit.report.plan import Plan, Threshold
from memfit.report.progress import progress
from memfit.scheduling.budget import Budget, between
from memfit.sizes import format_size

_NEGLIGIBLE = 0.01
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True would make it fit"


def answer(
    fake_step: FakeStep, budget: Budget | None, other_bytes: int, request: Request
) -> Forecast:
    """Makes the forecast. `other_bytes` is what unrelated tensors hold on the device."""
    frozen = frozen_block_sizes(fake_step)
    if cuts := cuts_of(fake_step.modules):
        # A model that cannot run without its later blocks is traced whole.
        with contextlib.suppress(CannotPlanError), shortened(cuts, fake_step.all_modules):
            short = dataclasses.replace(fake_step, cuts=cuts)
            return _answer(short, budget, other_bytes, request, frozen)
    return _answer(fake_step, budget, other_bytes, request, frozen)


def _answer(
    fake_step: FakeStep,
    budget: Budget | None,
    other_bytes: int,
    request: Request,
    frozen: Sequence[int],
) -> Forecast:
    with progress("Following the step as it is"):
        plain = unrolled(follow(fake_step))
        checkpointed = _with_checkpointing(fake_step)
    with progress("Tracing the step"):
        planned = DeepStep(fake_step) if fake_step.cuts else PlannedStep(fake_step)
    with progress("Finding the least budget"):
        min_bytes = planned.min_bytes()
        min_bytes = other_bytes + (
            min_bytes if fake_step.shards else min(min_bytes, plain.peak_bytes)
        )
    budget_bytes = _in_bytes(budget, fake_step.target, plain, planned, other_bytes)
    capacity = Capacity(budget_bytes, fake_step.target.capacity_bytes, plain, other_bytes)
    with progress("Finding the frontier"):
        fits_unfitted = _fits(capacity, plain)
        fits, plan = _verdict(capacity, planned, fits_unfitted)
        on_device, offloaded = _as_verdict(fits, plan), None
        is_asked = request.offload != "none"
        if fake_step.target.is_cuda and (is_asked or not fits_unfitted):
            host = Offloading(fake_step, planned, request, frozen, is_asked or fits is False)
            planned = host.lowest if is_asked else planned
            if not fits_unfitted:
                offloaded_fits, offloaded_plan = _offloaded_verdict(capacity, host, fits_unfitted)
                offloaded = _as_verdict(offloaded_fits, offloaded_plan)
                if is_asked and (offloaded_fits or not fits):
                    fits, plan = offloaded_fits, offloaded_plan
    with progress("Finding the largest batch"):
        batches = lengths = Largest()
        if fits is not None:
            batches, lengths = largest_sizes(
                fake_step, capacity, planned, bool(fits_unfitted), fits
            )
    notes = (*_notes(fake_step, capacity, fits_unfitted, plan), *plain.notes, *plan.notes)
    notes += lengths.notes
    if is_asked and not fake_step.target.is_cuda:
        notes += ("offloading does nothing on the CPU",)
    plan = dataclasses.replace(
        plan, budget_bytes=plan.budget_bytes + other_bytes, notes=tuple(dict.fromkeys(notes))
    )
    return Forecast(
        **vars(plan),
        device=fake_step.target.name,
        capacity_bytes=fake_step.target.capacity_bytes,
        is_estimate=fake_step.target.is_cuda or fake_step.shards is not None,
        min_bytes=min_bytes,
        fits=fits,
        fits_unfitted=fits_unfitted,
        with_checkpointing=_checkpointed_verdict(capacity, checkpointed),
        with_memfit=on_device,
        with_offloading=offloaded,
        batch=fake_step.size(0),
        largest_unfitted_batch=batches.unfitted,
        largest_batch=batches.fitted,
        longest_unfitted_sequence=lengths.unfitted,
        longest_sequence=lengths.fitted,
        _plain=plain.timeline,
    )


def _with_checkpointing(fake_step: FakeStep) -> Lifetimes | None:
    """Returns None for a model without blocks, or with blocks that cannot be checkpointed."""
    with restored(fake_step.all_modules), quiet(), contextlib.suppress(CannotPlanError):
        if not fake_step.shards and turn_on_checkpointing(fake_step.modules):
            return unrolled(follow(fake_step))
    return None


def _checkpointed_verdict(capacity: Capacity, step: Lifetimes | None) -> Verdict | None:
    if step is None:
        return None
    overhead = step.seconds / (capacity.plain.seconds or 1.0) - 1
    return Verdict(_fits(capacity, step), step.peak_bytes, max(overhead, 0.0))


def _as_verdict(fits: bool | None, plan: Plan) -> Verdict:
    """Without a limit, it is the lowest point of the frontier."""
    peak_bytes, overhead = plan.frontier[-1] if fits is None else (plan.peak_bytes, plan.overhead)
    return Verdict(fits, peak_bytes, overhead, plan.host_bytes)


def _fits(capacity: Capacity, step: Lifetimes) -> bool | None:
    if capacity.limit_bytes is None:
        return None
    return step.peak_bytes <= capacity.limit_bytes and capacity.serves_plain(step.graph)


def _in_bytes(
    budget: Budget | None, target: Target, plain: Lifetimes, planned: PlannedStep, other_bytes: int
) -> int | None:
    """Converts a budget to bytes. Returns None if only the device's size limits the step."""
    if budget is None:
        return None
    if budget.nbytes is not None:
        return budget.nbytes
    if budget.ratio is not None:
        lowest = min(planned.floor_bytes, plain.peak_bytes)
        return other_bytes + between(budget.ratio, lowest, plain.peak_bytes)
    if not target.is_cuda:
        return backend_of(CPU).available_bytes(other_bytes)
    if target.capacity_bytes is None:
        raise ValueError('The budget "auto" needs a device of known size. Name a GPU, or its size.')
    return None


def _verdict(
    capacity: Capacity, planned: PlannedStep, fits_unfitted: bool | None
) -> tuple[bool | None, Plan]:
    """Returns whether the step fits at all, and the plan to show."""
    limit_bytes, plain = capacity.limit_bytes, capacity.plain
    if fits_unfitted is not False:
        is_lowest = planned.link is not None  # Then it is asked only for what it can reach.
        most_bytes = planned.fixed_bytes + planned.points()[0].peak_bytes
        plan = planned.plan(planned.floor_bytes if is_lowest else most_bytes)
        peak_bytes = plan.peak_bytes if is_lowest else plain.peak_bytes
        plan = dataclasses.replace(
            plan, budget_bytes=limit_bytes or plain.peak_bytes, peak_bytes=peak_bytes
        )
        return fits_unfitted, _from_plain(plan, plain)
    if served_bytes := planned.budget_in(capacity):
        return True, _from_plain(planned.plan(served_bytes), plain)
    plan = _from_plain(planned.plan(planned.floor_bytes), plain)
    expandable = dataclasses.replace(capacity, expandable_segments=True)
    if planned.floor_bytes <= (limit_bytes or 0) and planned.budget_in(expandable):
        note = f"the lowest plan runs out through fragmentation; {_EXPANDABLE}"
        plan = dataclasses.replace(plan, notes=(note, *plan.notes))
    if plan.peak_bytes >= plain.peak_bytes:
        nothing = {"overhead": 0.0, "least_overhead": 0.0, "recomputed": (), "split": ()}
        plan = dataclasses.replace(plan, peak_bytes=plain.peak_bytes, **nothing)  # type: ignore[arg-type]
    return False, dataclasses.replace(plan, budget_bytes=limit_bytes or 0)


def _offloaded_verdict(
    capacity: Capacity, host: Offloading, fits_unfitted: bool | None
) -> tuple[bool | None, Plan]:
    step = host.within(capacity.limit_bytes) if capacity.limit_bytes else host.lowest
    fits, plan = _verdict(capacity, step, fits_unfitted)
    return fits, host.described(step, plan)


def _from_plain(plan: Plan, plain: Lifetimes) -> Plan:
    """Starts the plan's frontier at the plain step.

    The planned graph's own order can peak above the plain step, so such points are dropped.
    """
    lower = [point for point in plan.frontier if point.peak_bytes < plain.peak_bytes]
    frontier = (Threshold(plain.peak_bytes, 0.0), *lower)
    return dataclasses.replace(plan, unfitted_bytes=plain.peak_bytes, frontier=frontier)


def _notes(
    fake_step: FakeStep, capacity: Capacity, fits_unfitted: bool | None, plan: Plan
) -> Iterator[str]:
    if fake_step.target.is_cuda:
        yield "an estimate: CUDA's kernels and allocator are modelled, and nothing ran on a GPU"
    for cut in fake_step.cuts:
        name, count = type(cut.blocks[-1]).__name__, len(cut.blocks)
        yield f"{cut.kept} of the {count} blocks of class {name} were traced, and stand for all"
    if fits_unfitted is False and capacity.plain.peak_bytes <= (capacity.limit_bytes or 0):
        expandable = dataclasses.replace(capacity, expandable_segments=True)
        note = "as it is, the step runs out through fragmentation"
        yield f"{note}; {_EXPANDABLE}" if expandable.serves_plain(capacity.plain.graph) else note
    if plan.budget_bytes < (limit_bytes := capacity.limit_bytes or 0):
        yield f"the budget is lowered from {format_size(limit_bytes)}, to allow for fragmentation"
    if capacity.other_bytes > _NEGLIGIBLE * capacity.plain.peak_bytes:
        yield (
            f"{format_size(capacity.other_bytes)} of other tensors are alive; the peaks leave them "
            "out, and the verdicts and min_bytes allow for them"
        )
    if fake_step.modules and not any(module.training for module in fake_step.all_modules):
        yield "the model is in eval mode, and so has no dropout; call model.train() first"
