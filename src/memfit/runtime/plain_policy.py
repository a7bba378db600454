"""Decides whether a step fits as it is, and so runs as plain PyTorch with no capture and no plan.

That takes the trace of an earlier step, so a model's first step is never plain unless no plan fits.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memfit._torch.meter import is_out_of_memory
from memfit._torch.modes import tree_leaves
from memfit._torch.tensors import is_plain
from memfit.runtime.history import KnownStep, StepHistory
from memfit.runtime.signature import Signature
from memfit.runtime.step import Step
from memfit.scheduling.baseline import Baseline
from memfit.scheduling.plain import plain_bound_bytes, plain_peak_bytes
from memfit.scheduling.summary import StepOutcome


class PlainStep(NamedTuple):
    """Why a step is known to fit as it is."""

    known: KnownStep
    """An earlier step of these sizes, or of the nearest ones."""
    signature: Signature
    """The signature under which it is measured, which a smaller batch shares with a larger."""
    peak_bytes: Callable[[], int]
    """Gives the predicted peak above the baseline, which may take a dry run."""


def may_run_plain(history: StepHistory) -> bool:
    """A ratio asks for a plan, Inductor for compiled code, and stepping early for its checks."""
    is_eager = history.scheduler.backend == "eager" and not history.optimizers.in_backward()
    is_predictable = history.device_backend.has_predictable_kernels
    is_streamed = history.scheduler.host is not None and any(history.scheduler.host.streamed)
    return is_eager and is_predictable and history.budget.ratio is None and not is_streamed


def choose_plain(step: Step, waiting: int) -> PlainStep | None:
    """`waiting` counts the earlier calls that hold activations for the same backward pass."""
    history, baseline = step.history, step.baseline
    nearest = history.nearest_completed(step.signature) if may_run_plain(history) else None
    if nearest is None:
        return None
    signature, growth = nearest
    if history.known[signature.of_trace].outcome.has_taken_over:
        return None  # Plain PyTorch would recompute what the plan can keep.
    # A plain call cannot give its activations up, so the calls that follow it must fit as well.
    later = history.company.get(signature.of_trace, [])[waiting + 1 :]
    calls = [(history, signature), *later]
    # On a nearly full card it takes a plan, which is checked against fragmentation.
    limit_bytes = history.device_backend.safe_peak_bytes(baseline.live_bytes)
    # Attention grows with the square of the length.
    room_bytes = int((min(step.budget_bytes, limit_bytes) - baseline.base_bytes) / growth**2)
    for is_exact in (False, True):
        peaks = [_peak_bytes(*call, baseline, room_bytes if is_exact else None) for call in calls]
        if None not in peaks and sum(filter(None, peaks)) <= room_bytes:
            own = functools.partial(_peak_bytes, history, signature, baseline, 2**62, False)
            return PlainStep(
                history.known[signature.of_trace],
                signature if growth == 1 else step.signature,
                lambda: int((own() or peaks[0] or 0) * growth**2),  # noqa: B023
            )
    return None


def last_resort(step: Step) -> PlainStep | None:
    """For a step that no plan fits. If none of it has run yet, plain PyTorch may still fit."""
    history, trace = step.history, step.trace
    room_bytes = step.budget_bytes - step.baseline.base_bytes
    if trace is None or step.interceptor.calls or room_bytes <= 0 or not may_run_plain(history):
        return None
    if trace.deferred_bytes:  # Nobody knows yet what the program will do with whole logits.
        return None
    behaviour = step.behaviours(trace)[-1]
    peak_bytes = history.plain_peaks.get(step.signature) or plain_peak_bytes(
        trace, behaviour, history.scheduler.costs
    )
    if peak_bytes is None or peak_bytes > room_bytes:
        return None
    outcome = StepOutcome(trace, behaviour, step.baseline, step.budget_bytes, None, ())
    known = history.known[step.signature.of_trace] = KnownStep(outcome, has_completed=True)
    history.note_plain_peak(step.signature, peak_bytes)
    return PlainStep(known, step.signature, lambda: peak_bytes)


def run_plain(step: Step, plain: PlainStep, call: Callable[[], Any]) -> Any:
    step.turn_plain(plain.signature)
    try:
        result = call()
    except RuntimeError as error:
        if is_out_of_memory(error):  # If the program tries again, the step is planned.
            step.history.note_plain_peak(plain.signature, step.budget_bytes)
        raise
    outputs = [own for own in tree_leaves(result) if torch.is_tensor(own) and own.grad_fn]
    for output in filter(is_plain, outputs):
        step.storages.add_held(output)
    # The autograd graph keeps this token alive, and so shows whether a backward pass can come.
    token = _Token()
    for output in outputs:
        output.grad_fn.metadata["memfit"] = token  # type: ignore[union-attr, index]
    step.end_plain_forward(weakref.ref(token), plain.peak_bytes)
    facts = {"baseline": step.baseline, "budget_bytes": step.budget_bytes}
    outcome = plain.known.outcome._replace(**facts, plain_bytes=plain.peak_bytes)  # type: ignore[arg-type]
    step.history.note_plain(step.signature, outcome, step.storages)
    return result


class _Token:
    pass


def _peak_bytes(
    history: StepHistory,
    signature: Signature,
    baseline: Baseline,
    room_bytes: int | None,
    allows_for_data: bool = True,
) -> int | None:
    """Without `room_bytes` it gives a loose bound. With it, it may give up on a larger step."""
    if (known := history.step_like(signature)) is None:
        return None
    trace = known.outcome.trace
    growth = trace.data_growth if allows_for_data else 1
    if (measured_bytes := history.plain_peaks.get(signature)) is not None:
        return int(measured_bytes * growth)
    if history.optimizers is not baseline.optimizers:
        baseline = dataclasses.replace(known.outcome.baseline, stale_bytes=0)
    behaviour = history.behaviours(trace, baseline)[0]
    avoided_bytes = history.avoided_bytes.get(signature.of_trace, 0)
    if room_bytes is None:
        return int((plain_bound_bytes(trace, behaviour) + avoided_bytes) * growth)
    if trace.activation_bytes > 1.1 * room_bytes:
        return None
    peak_bytes = plain_peak_bytes(trace, behaviour, history.scheduler.costs)
    return None if peak_bytes is None else int((peak_bytes + avoided_bytes) * growth)
