"""Measures the real peak of each step, warns if it is over the budget, and corrects later plans.

A watch starts with a call of a fitted model, and ends when the optimizer has stepped or the next
step starts. It is exact until that kind of step has kept its budget, and after that only now and
then. In between it sees just a new high of the allocator's own counter, which the CPU lacks.
"""

import atexit
import threading
import warnings
from collections.abc import Callable
from typing import Any

from memfit._torch import hooks, modes
from memfit.deferred import product
from memfit.device.base import DeviceBackend
from memfit.device.gauge import Gauge, Span
from memfit.errors import BudgetWarning
from memfit.execution import output_gradients
from memfit.runtime.history import PLAIN
from memfit.runtime.watched_step import Mark, WatchedStep
from memfit.scheduling.places import OPTIMIZER, Place
from memfit.scheduling.trace import EagerCall
from memfit.sizes import format_size

_thread = threading.local()


class Watch:
    """Covers one step, or several that hold their activations at the same time."""

    def __init__(self, first: WatchedStep) -> None:
        self.steps: list[WatchedStep] = []
        self.peak_bytes = 0
        self._stepped: set[int] = set()
        self.gauge = Gauge(first.history.device_backend, Mark(first, first.place))

    def check(self, place: Place) -> None:
        """Reads the gauge, and warns at once of a peak that is over a step's budget."""
        highest_bytes = self.gauge.read()
        span = max(self.gauge.spans, key=lambda span: span.peak_bytes)
        if highest_bytes > span.peak_bytes:
            span = Span(Mark(self.steps[-1], place), peak_bytes=highest_bytes)
        self.peak_bytes = max(self.peak_bytes, span.peak_bytes)
        for watched in self.steps if self.gauge.is_exact or highest_bytes else ():
            watched.history.measured_peak_bytes = self.peak_bytes
        watched = min(self.steps, key=lambda watched: watched.history.budget.limit_bytes)
        if span.peak_bytes > watched.history.budget.limit_bytes and not watched.has_warned:
            watched.has_warned, watched.history.measured_peak_bytes = True, span.peak_bytes
            warnings.warn(_overrun_message(watched, span), BudgetWarning, stacklevel=2)

    def run_backward(self, run: Callable[[], Any], wanted_nodes: list[Any], retains: bool) -> Any:
        output_gradients.before_backward(wanted_nodes)
        product.before_backward(wanted_nodes)
        waiting = [watched for watched in self.steps if watched.is_waiting()]
        for watched in waiting[-1:] if all(watched.is_plain for watched in waiting) else ():
            watched.enter(Place("backward"))
        try:
            result = run()
        except BaseException:
            end(learns=False)
            raise
        finally:
            product.after_backward()
        for watched in (watched for watched in waiting if watched.is_plain):
            watched.has_gone_backward = True
            watched.is_waiting = lambda: False
            watched.enter(OPTIMIZER)
        self.check(Place("backward"))
        will_step = any(watched.history.optimizers.alive() for watched in self.steps)
        if self._is_over and not (retains or will_step):
            end()
        return result

    def note_optimizer(self, optimizer: object) -> None:
        self._stepped.add(id(optimizer))
        optimizers = (own for watched in self.steps for own in watched.history.optimizers.alive())
        if self._is_over and self._stepped.issuperset(map(id, optimizers)):
            end()

    @property
    def _is_over(self) -> bool:
        return not any(watched.is_waiting() for watched in self.steps)

    def learn(self) -> None:
        calls = [(watched.history, watched.signature) for watched in self.steps]
        for watched in (watched for watched in self.steps if watched.has_gone_backward):
            watched.history.company[watched.signature.of_trace] = calls
            watched.learn(self.gauge, self.peak_bytes, is_alone=len(calls) == 1)


def _overrun_message(watched: WatchedStep, span: Span[Mark]) -> str:
    place, trace = span.label.place, span.label.step.trace
    where = {
        "planning": "while memfit planned it",
        "forward": "in the forward pass",
        "loss": "in the loss outside the model",
        "backward": "in the backward pass",
        "optimizer": "after the backward pass, up to the optimizer's step",
    }[place.name]
    is_known = place.name == "backward" and span.label.expected
    call = trace.calls[place.call] if trace and is_known else None
    where += f" of uncaptured code at {call.where}" if isinstance(call, EagerCall) else ""
    where += f" ({span.operator})" if span.operator else ""
    budget_bytes = watched.history.budget.limit_bytes
    return (
        f"This training step took {format_size(span.peak_bytes)} {where}, which is "
        f"{format_size(span.peak_bytes - budget_bytes)} over its budget of "
        f"{format_size(budget_bytes)}. The next plan allows for that, or BudgetError says that "
        "none can."
    )


def current() -> Watch | None:
    """Returns this thread's watch. Inside a backward pass it cannot be read, so that gives None."""
    return getattr(_thread, "watch", None) if modes.backward_pass_id() < 0 else None


def waiting_steps() -> list[WatchedStep]:
    """Ends the watch if all its steps are over, and otherwise returns those that are not."""
    watch = current()
    waiting = [watched for watched in watch.steps if watched.is_waiting()] if watch else []
    if not waiting:
        end()
    return waiting


def unseen_bytes(waiting: list[WatchedStep], backend: DeviceBackend) -> int:
    """What plain steps hold for their backward pass, and the device's own count cannot see."""
    watch = current()
    if not (watch and backend.is_host and any(watched.is_plain for watched in waiting)):
        return 0
    if not watch.gauge.is_exact:
        return sum(watched.held_bytes() for watched in waiting)
    watch.gauge.read()
    nbytes = max(watch.gauge.live_bytes - backend.allocated_bytes(), 0)
    if len(waiting) == 1:
        held, signature = waiting[0].history.plain_held, waiting[0].signature
        held[signature] = max(held.get(signature, 0), nbytes)
    return nbytes


def begin(watched: WatchedStep) -> None:
    if modes.backward_pass_id() >= 0:
        return
    watch = current()
    if watch and (
        len(watch.steps) > 2**10 or watch.steps[0].history.device != watched.history.device
    ):
        end()
    if (watch := current()) is None:
        watch = _thread.watch = Watch(watched)
        hooks.around_backward(watch.run_backward)
    else:
        watch.gauge.mark(Mark(watched, watched.place))
    watch.steps.append(watched)
    watched.gauge, watched.trail = watch.gauge, watch.steps[0].trail
    watched.turn(PLAIN if watched.is_plain else None, watched.baseline.live_bytes)


def end(learns: bool = True) -> None:
    """Without `learns`, it drops what was measured, as it does for a step that has failed."""
    if (watch := current()) is None:
        return
    _thread.watch = None
    hooks.around_backward(None)
    watch.gauge.stop()
    try:
        if learns:
            watch.check(OPTIMIZER)
    finally:
        if learns:
            watch.learn()
        for watched in watch.steps:
            watched.gauge = None


def forget(watched: WatchedStep) -> None:
    """Ends the watch if it has covered nothing but this step, which has not run."""
    if (watch := current()) and watch.steps == [watched]:
        end(learns=False)


def after_optimizer_step(optimizer: object) -> None:
    if watch := current():
        watch.note_optimizer(optimizer)


atexit.register(end, learns=False)
