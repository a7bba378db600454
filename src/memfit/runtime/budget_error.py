"""Builds a `BudgetError`, which gives a budget that works and says what makes it so high."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from memfit._torch.module_tree import all_of
from memfit._torch.tensors import is_plain
from memfit.compiler.ir import Op, leaves
from memfit.errors import BudgetError
from memfit.execution.dry_run import UNCERTAINTY, ForwardRun, dry_runs_of, plain_dry_run_bytes
from memfit.planner.verify import verify
from memfit.runtime import rank_watchdog
from memfit.runtime.offload_advice import offload_advice
from memfit.runtime.plan_events import log_refusal
from memfit.runtime.step import Step
from memfit.scheduling.baseline import Baseline
from memfit.scheduling.floor import Floor, Floors
from memfit.scheduling.min_bytes import Evidence, min_bytes_of
from memfit.scheduling.notes import NoteKind
from memfit.scheduling.step_graph import OPTIMIZER
from memfit.scheduling.summary import ModuleNames
from memfit.scheduling.trace import GraphCall, Trace
from memfit.sizes import format_size, parse_size
from memfit.training.resident import resident_bytes

_EXTRAPOLATED = 2
"""The factor of safety on a step's own memory, if only the step's first part is known."""
_LAZY_COPIES = 4
"""A parameter that does not exist yet is allowed two of its size as state, and one as workspace."""
_WORTH_STEPPING = 0.1
"""`step_in_backward` is recommended if gradients make up this share of the floor."""
_MANY_GRAPHS, _BREAKS_NAMED = 8, 3
_ADVICE = (
    "Raise the budget, or lower the floor with a smaller batch, lower precision or an optimizer "
    "with less state."
)
_FOR_FINDERS = "A batch-size finder can treat this like CUDA out of memory."
"""Accelerate, the Trainer and Lightning know a batch that is too large by these last words."""


class RefusedCall(NamedTuple):
    """The call of a fitted model that is refused, which dry runs repeat."""

    forward: Callable[[], object]
    """It runs the call as the step did, captured or not."""
    plain: Callable[[], object]
    arguments: Sequence[object]


def refuse_forward(
    modules: Sequence[nn.Module], step: Step, ran_out: str | None, call: RefusedCall
) -> BudgetError:
    """`ran_out` is the device's out-of-memory message, if that is what stopped the step."""
    step.refuse()
    if step.trace is not None:
        known = ForwardRun(step.trace, step.minimal_bytes)
        return _announced(_explain(modules, step, known, ran_out, call), step)
    # A dry run would repeat FSDP's collectives, on this rank alone.
    every, scheduler = all_of(modules), step.history.scheduler
    dry_runs = [] if step.baseline.sharding else dry_runs_of(call.forward, scheduler, every)
    return _announced(_estimate(modules, step, dry_runs, call, ran_out), step)


def refuse_backward(modules: Sequence[nn.Module], step: Step, ran_out: str | None) -> BudgetError:
    assert step.trace is not None
    lost = step.refuse()
    for optimizer in step.history.optimizers.in_backward():
        optimizer.abandon()
    error = _explain(modules, step, ForwardRun(step.trace, step.minimal_bytes), ran_out)
    if lost:
        message = (
            f"{error}\nThis batch had already been added to {lost} accumulated gradients. Call "
            "zero_grad() before you go on."
        )
        error = BudgetError(message, error.min_bytes, error.is_estimate)
    return _announced(error, step)


def _announced(error: BudgetError, step: Step) -> BudgetError:
    """Tells the other ranks and PyTorch's structured trace of the error, and returns it."""
    rank_watchdog.note_refusal(error)
    log_refusal(error, step.budget_bytes, step.trace)
    return error


def _explain(
    modules: Sequence[nn.Module],
    step: Step,
    run: ForwardRun,
    ran_out: str | None,
    call: RefusedCall | None = None,
) -> BudgetError:
    """Builds the error for a step whose whole trace is known, from a real run or a dry run."""
    trace, uncertainty = run.trace, run.uncertainty
    lazy_bytes = run.lazy_bytes * (_LAZY_COPIES if step.history.optimizers.alive() else 1)
    baseline = dataclasses.replace(
        step.baseline,
        live_bytes=step.baseline.live_bytes + lazy_bytes,
        optimizer_needs=step.watched.baseline.optimizer_needs,
    )
    trial_bytes = 0 if ran_out or uncertainty else step.trial_bytes
    floors = Floors(step.history.scheduler, trace, baseline, trial_bytes, run.minimal_bytes)
    behaviours = step.history.behaviours(trace, baseline)
    floor, frugal = floors.at_worst(behaviours[0]), floors.of(behaviours[-1])
    frugal.problem.learn_from(floor.problem)
    evidence = _evidence(modules, step, trace, None if ran_out else call)
    min_bytes = min_bytes_of(floors, behaviours[0], uncertainty, evidence)
    frugal_bytes = frugal.min_bytes(uncertainty)
    is_measured = floor.problem.leanest.step.is_measured and not uncertainty
    is_estimate = baseline.optimizer_needs.is_estimate or not is_measured
    parts = [*_resident(modules, baseline), *_at_peak(modules, floor)]
    advice = _ADVICE
    if floor.gradient_bytes > _WORTH_STEPPING * floor.peak_bytes:
        advice += " A loop that neither accumulates nor clips can pass step_in_backward=True."
    if step.budget_bytes < frugal_bytes < 0.98 * min_bytes and not ran_out:
        advice = (
            "That allows for accumulating gradients and for keeping the outputs. Without either, "
            f"{format_size(frugal_bytes)} is enough.\n{advice}"
        )
    if not ran_out:
        remedies = *_breaks(step, [trace]), *offload_advice(modules, step, floor, min_bytes)
        advice = "\n".join([*remedies, advice])
    return _error(step, min_bytes, is_estimate, parts, ran_out, advice)


def _evidence(
    modules: Sequence[nn.Module], step: Step, trace: Trace, call: RefusedCall | None
) -> Evidence:
    arguments = leaves(torch.Tensor, call.arguments if call else ())
    sizes = tuple(own.nbytes for own in arguments if is_plain(own))
    if overrun_bytes := step.history.corrections.overrun_bytes(trace):
        return Evidence(sizes, None, overrun_bytes, is_whole_overrun=True)
    plain_bytes = None
    if call and trace.has_segments and not step.baseline.sharding:
        plain_bytes = plain_dry_run_bytes(call.plain, step.history.scheduler.costs, all_of(modules))
    so_far_bytes = step.history.measured_peak_bytes if step.watched.has_warned else 0
    return Evidence(sizes, plain_bytes, so_far_bytes or 0)


def _estimate(
    modules: Sequence[nn.Module],
    step: Step,
    dry_runs: Sequence[ForwardRun],
    call: RefusedCall,
    ran_out: str | None,
) -> BudgetError:
    """Builds the error for a step that was stopped before all of it was known."""
    complete = {run.trace.activation_bytes: run for run in dry_runs if run.is_complete}
    errors = [_explain(modules, step, run, ran_out, call) for run in complete.values()]
    if errors:
        return max(errors, key=lambda error: error.min_bytes)
    trained_bytes = sum(
        p.nbytes for module in modules for p in module.parameters() if p.requires_grad
    )
    seen = [(run.trace, run.minimal_bytes or 0) for run in dry_runs] + [
        (step.interceptor.trace(), step.minimal_bytes or 0)
    ]
    own_bytes = max(
        _extrapolated(trace, minimal_bytes, trained_bytes) for trace, minimal_bytes in seen
    )
    own_bytes = _EXTRAPOLATED * max(own_bytes, _from_widths(modules, call.arguments))
    gradient_bytes = 2 * trained_bytes + step.baseline.optimizer_needs.workspace_bytes
    parts = [
        *_resident(modules, step.baseline),
        (gradient_bytes, "gradients and the optimizer's step"),
        (own_bytes, "activations, extrapolated from the part of the step that could be followed"),
    ]
    advice = "\n".join([*_breaks(step, [trace for trace, _ in seen]), _ADVICE])
    return _error(step, sum(nbytes for nbytes, _ in parts), True, parts, ran_out, advice)


def _extrapolated(trace: Trace, minimal_bytes: int, trained_bytes: int) -> int:
    """Sums all tensors of the calls so far, and scales that up by the parameters not yet used."""
    total = minimal_bytes + sum(slot.nbytes for slot in trace.slots)
    for call in trace.calls:
        if isinstance(call, GraphCall):
            total += sum(
                call.joint.values[v].nbytes for op in call.joint.forward for v in op.writes
            )
        else:
            total += call.saved_bytes + call.backward_bytes
    used_bytes = sum(trace.outside_bytes)
    return int(total * max(trained_bytes / used_bytes, 1)) if used_bytes else total


def _from_widths(modules: Sequence[nn.Module], arguments: Sequence[object]) -> int:
    """Guesses two activations for each weight and token or pixel, when nothing could be traced."""
    tensors = [a for a in arguments if isinstance(a, torch.Tensor) and a.numel() and a.dim()]
    features = (t.shape[1 if t.dim() > 3 else -1] if t.is_floating_point() else 1 for t in tensors)
    rows = max((t.numel() // width for t, width in zip(tensors, features, strict=True)), default=1)
    weights = (p for module in modules for p in module.parameters() if not nn.parameter.is_lazy(p))
    return sum(2 * rows * max(p.shape[:2]) * p.dtype.itemsize for p in weights if p.dim() > 1)


def _error(
    step: Step,
    min_bytes: int,
    is_estimate: bool,
    parts: list[tuple[int, str]],
    ran_out: str | None,
    advice: str,
) -> BudgetError:
    is_ratio = step.history.budget.ratio is not None
    budget = "its budget" if is_ratio else f"a budget of {format_size(step.budget_bytes)}"
    headline = f"This training step does not fit in {budget}."
    if ran_out and step.headroom_bytes > 0:
        headline = (
            f"The device ran out of memory in the first step, under {budget}. Either it has "
            "less than that to give, or a kernel takes more than memfit foresaw."
        )
    if ran_out:
        min_bytes = max(min_bytes, 0 if is_ratio else step.budget_bytes)
        min_bytes, is_estimate = min_bytes + 3 * _requested_bytes(ran_out), True
    if not is_ratio and min_bytes <= step.budget_bytes:
        min_bytes, is_estimate = math.ceil(step.budget_bytes * (1 + UNCERTAINTY)), True
    rest = min_bytes - sum(nbytes for nbytes, _ in parts)
    rows = [f"  {format_size(n):>11}  {what}" for n, what in [*parts, (rest, "margin")] if n > 0]
    kind = "an estimate that errs high" if is_estimate else "measured"
    need = f"It needs {format_size(min_bytes)} (min_bytes={min_bytes}, {kind}):"
    lines = [headline, need, *rows, advice, _FOR_FINDERS]
    return BudgetError("\n".join(lines), min_bytes, is_estimate)


def _breaks(step: Step, traces: Sequence[Trace]) -> list[str]:
    """Names the graph breaks, if they have made many more graphs than there are blocks."""
    blocks = sum(1 for stack in step.stacks for _ in stack.blocks)
    notes = [own.text for own in step.interceptor.notes if own.kind is NoteKind.GRAPH_BREAK]
    graphs = max(sum(isinstance(call, GraphCall) for call in trace.calls) for trace in traces)
    if not notes or graphs <= blocks + _MANY_GRAPHS:
        return []
    return [
        "What passes from one captured graph to the next is kept, and this step has many graphs:",
        *(f"  {text}" for text in notes[:_BREAKS_NAMED]),
        "Remove those breaks, or put torch.utils.checkpoint around the code that has them.",
    ]


def _requested_bytes(message: str) -> int:
    match = re.search(r"allocate ([\d.]+) ?(bytes|[KMG]iB)", message)
    return parse_size(match[1] + match[2].replace("bytes", "B")) if match else 0


def _resident(modules: Sequence[nn.Module], baseline: Baseline) -> list[tuple[int, str]]:
    own_bytes = resident_bytes(modules, baseline.device)
    state_bytes = baseline.optimizer_needs.state_bytes
    return [
        (own_bytes, "parameters and buffers"),
        (state_bytes, "optimizer state"),
        (baseline.streaming.window_bytes, "weights on their way from the host"),
        (baseline.sharding_bytes, "FSDP's gathered parameters, and gradients on their way"),
        (
            baseline.base_bytes - own_bytes - state_bytes - baseline.transit_bytes,
            "other live tensors, the batch among them",
        ),
    ]


def _at_peak(modules: Sequence[nn.Module], floor: Floor) -> list[tuple[int, str]]:
    """Breaks the step's own memory at the floor into rows for the message."""
    gradients = (floor.gradient_bytes, "gradients")
    step, schedule, _ = floor.problem.leanest
    if floor.forward_bytes > schedule.peak_bytes:
        return [
            gradients,
            (floor.forward_bytes, "the first forward pass, and a loss outside the model"),
        ]

    def footprint(index: int) -> int:
        op = step.graph.operators[index]
        if not (op.cost_seconds or op.workspace_bytes):
            return 0  # It only marks what is alive.
        return op.workspace_bytes if op.name == OPTIMIZER else step.graph.least_bytes(op)

    # Near the floor many moments are equally high. The largest operator is the one to blame.
    moments = zip(schedule.order, verify(step.graph, schedule), strict=True)
    index = max(
        (k for k, at in moments if at.peak_bytes >= 0.95 * schedule.peak_bytes), key=footprint
    )
    name, origin = step.graph.operators[index].name, step.origins.get(index)
    if origin and isinstance(origin.item, Op):
        where = ModuleNames(modules).of(origin.item)
        what = "slices of operators" if index in step.loops else f"the operator {name}"
        name = f"{what} in {where}, with inputs, outputs and workspace"
    own_bytes = min(footprint(index), schedule.peak_bytes)
    held = (schedule.peak_bytes - own_bytes, "activations and outputs that are held meanwhile")
    return [gradients, (own_bytes, name), held]
