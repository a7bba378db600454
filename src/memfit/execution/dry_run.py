"""Runs a forward pass on fake tensors, to say what a refused step would have needed.

This runs the model's Python a second time, so it is done only on the way to an error.
"""

import contextlib
import dataclasses
import functools
import io
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from memfit._torch import modes
from memfit._torch.capture import is_compiling
from memfit._torch.tensors import is_fake, is_operator, name_of
from memfit.compiler.costs.model import Costs
from memfit.compiler.draws import unchanged_rng
from memfit.compiler.fake_memory import FakeMemoryTracker, Guesser
from memfit.compiler.ir import leaves
from memfit.execution.eager_segment import SegmentRecorder
from memfit.execution.interceptor import Interceptor, run_as_one
from memfit.execution.storages import StorageTracker, presumed_loss
from memfit.scheduling.programs import CallPlan
from memfit.scheduling.scheduler import Scheduler
from memfit.scheduling.trace import LEAST_DEFERRED_ROWS, EagerCall, GraphCall, Trace
from memfit.training.discovery import widest_layer
from memfit.training.rollback import Attributes, is_uninitialised

UNCERTAINTY, _GUESSED_UNCERTAINTY = 0.05, 0.5
_ALIKE_UNCERTAINTY = 0.1
"""It is for code that reads values, and does the same for both answers."""


@dataclass(frozen=True)
class ForwardRun:
    """What a forward pass has shown, on fake tensors or on real ones."""

    trace: Trace
    minimal_bytes: int | None
    is_complete: bool = True
    uncertainty: float = 0.0
    """The share by which the real step's own memory may exceed this run's."""
    lazy_bytes: int = 0
    """The size of the parameters and buffers that lazy modules will make."""
    has_guessed: bool = False
    """Whether it had to make up values, or sizes that depend on them."""


def dry_runs_of(
    forward: Callable[[], object], scheduler: Scheduler, modules: Sequence[nn.Module]
) -> list[ForwardRun]:
    """Makes one dry run. If the code reads values, it makes two, which answer 1 and 0."""
    first = _dry_run(forward, scheduler, modules, guesser := Guesser(1))
    if not guesser.has_guessed_values:
        return [first]
    runs = [first, _dry_run(forward, scheduler, modules, Guesser(0))]
    are_alike = len({(run.is_complete, run.trace.activation_bytes) for run in runs}) == 1
    if are_alike and not first.trace.has_custom_operators:
        return [dataclasses.replace(run, uncertainty=_ALIKE_UNCERTAINTY) for run in runs]
    return runs


def _dry_run(
    forward: Callable[[], object],
    scheduler: Scheduler,
    modules: Sequence[nn.Module],
    guesser: Guesser,
) -> ForwardRun:
    interceptor = Interceptor(StorageTracker(scheduler.costs.device), scheduler)
    if scheduler.may_split:
        interceptor.widest = functools.partial(widest_layer, modules)
    policy = _MinimalPolicy(scheduler, interceptor)
    result, is_complete = None, False
    with _changing_nothing(modules, scheduler.costs.device) as lazy:
        with _on_fakes(guesser), interceptor.intercepting(policy, None, _NoRoom()):
            result, is_complete = forward(), True
        trace = interceptor.trace()
        del result
        lazy_bytes = sum(tensor.nbytes for tensor in lazy if not nn.parameter.is_lazy(tensor))
    is_guess = guesser.has_guessed_values or trace.has_custom_operators
    uncertainty = _GUESSED_UNCERTAINTY if is_guess else UNCERTAINTY
    return ForwardRun(
        trace, policy.peak_bytes, is_complete, uncertainty, lazy_bytes, guesser.guesses > 0
    )


def plain_dry_run_bytes(
    call: Callable[[], object], costs: Costs, modules: Sequence[nn.Module]
) -> int | None:
    """The peak of a plain forward and backward pass, or None if fake tensors cannot show it."""
    if (first := _plain_dry_run(call, costs, modules, guesser := Guesser(1))) is None:
        return None
    if not guesser.has_guessed_values:
        return first
    is_alike = first == _plain_dry_run(call, costs, modules, Guesser(0))
    return int(first * (1 + (_ALIKE_UNCERTAINTY if is_alike else _GUESSED_UNCERTAINTY)))


def _plain_dry_run(
    call: Callable[[], object], costs: Costs, modules: Sequence[nn.Module], guesser: Guesser
) -> int | None:
    tracker = FakeMemoryTracker(costs.device, costs.likely_workspace_bytes)
    with _changing_nothing(modules, costs.device), _on_fakes(guesser), tracker.watcher:
        outputs = [own for own in leaves(torch.Tensor, modes.tree_leaves(call())) if own.grad_fn]
        seeds = presumed_loss([(at, own.numel()) for at, own in enumerate(outputs)])
        losses = [outputs[at].sum() for at in seeds]
        trained = [p for module in modules for p in module.parameters(False) if p.requires_grad]
        del outputs
        with modes.only_autocast(()):
            torch.autograd.grad(losses, trained, allow_unused=True)
        return tracker.peak_bytes
    return None


@contextlib.contextmanager
def _on_fakes(guesser: Guesser) -> Iterator[None]:
    """Also swallows errors, since much code cannot run on fake tensors."""
    with (
        contextlib.suppress(Exception),
        contextlib.redirect_stdout(io.StringIO()),
        modes.fake_mode(),
        modes.Watcher(guesser.dispatch),
        modes.Watcher(_sparing_real_tensors),
    ):
        yield


def _sparing_real_tensors(target: Any, args: Any, kwargs: Any) -> Any:
    """Fake mode really does arithmetic on real tensors and numbers, such as a counter's `+= 1`."""
    tensors = list(leaves(torch.Tensor, (args, kwargs)))
    is_real = tensors and not (is_compiling() or any(map(is_fake, tensors)))
    if is_real and is_operator(target) and name_of(target).endswith("_"):
        return args[0]
    return target(*args, **kwargs)


@contextlib.contextmanager
def _changing_nothing(
    modules: Sequence[nn.Module], device: torch.device
) -> Iterator[list[torch.Tensor]]:
    """Puts Python's state back afterwards. Gives the parameters and buffers that are lazy."""
    attributes = Attributes(modules)
    python_random, numpy_random = random.getstate(), np.random.get_state()
    for module in filter(is_uninitialised, modules):
        real = functools.partial(_initialise, module.initialize_parameters, device)
        vars(module)["initialize_parameters"] = real
    try:
        yield attributes.lazy_tensors
    finally:
        attributes.restore()
        random.setstate(python_random)
        np.random.set_state(numpy_random)


@torch.compiler.disable
def _initialise(initialise: Any, device: torch.device, *args: Any, **kwargs: Any) -> None:
    """A lazy parameter cannot become a fake one, so it is real until the dry run has ended."""
    with modes.without_modes(), unchanged_rng(device):
        initialise(*args, **kwargs)


class _NoRoom:
    """Has deferred outputs read in the smallest slices."""

    has_gone_backward, is_waiting = False, True

    def rows_at_once(self, rows: int, row_bytes: int, fixed_bytes: int) -> int:
        return max(min(rows, LEAST_DEFERRED_ROWS), 1)

    def run(self, work: Any, inputs: Sequence[torch.Tensor], peak_bytes: int) -> Any:
        return run_as_one(work, inputs, peak_bytes)

    def starts_backward(self, weight: torch.Tensor) -> bool:
        return False

    def note_avoided(self, nbytes: int) -> None:
        """A dry run has no history."""

    def holds(self, tensor: torch.Tensor) -> None:
        """Its outputs are dropped at once."""


class _MinimalPolicy:
    """A policy that saves only checkpoints, refuses nothing, and starts no trial run."""

    is_first = False

    def __init__(self, scheduler: Scheduler, interceptor: Interceptor) -> None:
        self._scheduler, self._interceptor = scheduler, interceptor
        self.peak_bytes = 0

    def _note(self, added_bytes: int) -> None:
        host, live_bytes = self._scheduler.host, self._interceptor.storages.live_bytes
        away_bytes = min(self._interceptor.movable_bytes(), host.link.host_bytes) if host else 0
        self.peak_bytes = max(self.peak_bytes, live_bytes - away_bytes + added_bytes)

    def plan_graph(self, index: int, call: GraphCall, whole: Trace | None) -> CallPlan:
        plan = self._scheduler.minimal_plans.within(call.joint, 0, 0)
        self._note(plan.forward_bytes)
        return plan

    def plan_segment(self, index: int) -> bool:
        return False

    def segment_grew(
        self, segment: SegmentRecorder, workspace_bytes: int, is_certain: bool = False
    ) -> None:
        self._note(workspace_bytes)

    def segment_closed(self, index: int, call: EagerCall) -> None:
        self._note(0)

    def will_change(self, tensor: torch.Tensor) -> None:
        """Fake operators change nothing."""
