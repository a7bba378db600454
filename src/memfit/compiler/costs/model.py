"""Gives each operator's cost: measured if the budget has room for a trial run, else estimated."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from memfit._torch import meter
from memfit._torch.layout import Layout
from memfit._torch.modes import is_dry_run
from memfit._torch.tensors import is_operator, name_of
from memfit.compiler import kernels
from memfit.compiler.costs import estimates
from memfit.compiler.costs.cache import Measurement, measurements_for
from memfit.compiler.costs.eager import EagerCosts
from memfit.compiler.costs.trial import Trial, is_safe_to_try
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.slicing.loop import Loop
from memfit.device.base import Usage
from memfit.device.lookup import backend_of

COST_SOURCES = ("model", "measure")


class Cost(NamedTuple):
    """The time and workspace of one run of an operator."""

    seconds: float
    workspace_bytes: int
    is_measured: bool
    """Whether the workspace was measured. Otherwise it is an estimate."""


class Costs:
    """Gives the sizes of values and the costs of operators, on the device that a budget is for.

    Workspace is measured where possible. Time is measured only if `source` is "measure", and
    otherwise comes from the device's roofline model.
    """

    def __init__(self, device: torch.device, source: str) -> None:
        self.device, self.device_backend = device, backend_of(device)
        self.revision = 0
        """A counter that rises whenever a cost that was given out may have changed."""
        self.eager = EagerCosts()
        self._is_timed = source == "measure"
        self._measurements = measurements_for(self.device_backend)
        self._unmeasurable: set[str] = set()
        self._known = weakref.WeakKeyDictionary[Op, tuple[int, int, Cost]]()
        """Each operator's cost, with the revision and the trial bytes at which it was found."""

    def size(self, value: Value) -> int:
        """The bytes that a value takes from the budget: none if it is on another device."""
        is_on_device = value.layout.device == self.device
        return self.device_backend.block_bytes(value.nbytes) if is_on_device else 0

    def of(self, op: Op, values: Sequence[Value], trial_bytes: int) -> Cost:
        """Returns the operator's cost, from the cache, a trial run or an estimate.

        An operator that is not in the cache gets a trial run, if its operands and an upper bound on
        its workspace fit in `trial_bytes`.
        """
        revision, tried_bytes, cost = self._known.get(op) or (-1, 0, None)
        is_final = cost and cost.is_measured and not self._is_timed
        if not cost or revision != self.revision or not (is_final or trial_bytes == tried_bytes):
            cost = self._of(op, values, trial_bytes)
            self._known[op] = self.revision, trial_bytes, cost
        return cost

    def _of(self, op: Op, values: Sequence[Value], trial_bytes: int) -> Cost:
        if isinstance(op.target, Loop):
            return self._of_loop(op.target, trial_bytes)
        if not self.device_backend.can_measure:
            likely_bytes = self.device_backend.block_bytes(
                estimates.likely_workspace_bytes(op, values)
            )
            return Cost(estimates.seconds(op, values), likely_bytes, False)
        key = _signature(op, values)
        found = self._measurements.get(key)
        if found is None or (self._is_timed and found.seconds is None):
            found = self._try(key, op, values, trial_bytes) or found
        seconds = found.seconds if found and self._is_timed else None
        if seconds is None:
            # No model knows a custom operator's arithmetic, so its real time counts too.
            timed_seconds = found.seconds if found and kernels.is_custom_op(op.target) else None
            seconds = max(estimates.seconds(op, values), timed_seconds or 0.0)
        if found is None:
            return Cost(seconds, self._most_workspace_bytes(op, values, trial_bytes), False)
        return Cost(seconds, found.workspace_bytes + estimates.generator_bytes(op), True)

    def likely_workspace_bytes(self, op: Op, values: Sequence[Value]) -> int:
        """The measured workspace, or else an estimate that is not meant to err high."""
        if isinstance(loop := op.target, Loop):
            return loop.cost(self.size, self._likely_cost)[1]
        found = self._measurements.get(_signature(op, values))
        return found.workspace_bytes if found else estimates.likely_workspace_bytes(op, values)

    def _likely_cost(self, op: Op, values: Sequence[Value]) -> Cost:
        return Cost(0.0, self.likely_workspace_bytes(op, values), False)

    def is_unknown(self, op: Op, values: Sequence[Value]) -> bool:
        """Whether this is a custom operator whose first real run is still to be measured."""
        if not kernels.is_custom_op(op.target):
            return False
        key = _signature(op, values)
        return self._measurements.get(key) is None and key not in self._unmeasurable

    def measuring(self, op: Op, values: Sequence[Value]) -> Callable[..., Any]:
        """Wraps a custom operator so that its first real run is measured, and its second timed.

        It cannot have a trial run, since it may have side effects.
        """
        key = _signature(op, values)

        def timed(found: Measurement, args: Any, kwargs: Any) -> Any:
            results: list[Any] = []
            seconds = self.device_backend.seconds_of(
                lambda: results.append(op.target(*args, **kwargs))
            )
            self._measurements.put(key, found._replace(seconds=seconds))
            self.revision += 1
            return results.pop()

        def call(*args: Any, **kwargs: Any) -> Any:
            found = self._measurements.get(key)
            if found and found.seconds is None and op.is_replayed and not is_dry_run():
                return timed(found, args, kwargs)
            if found or key in self._unmeasurable or is_dry_run():
                return op.target(*args, **kwargs)
            result, usage = self.device_backend.measure(lambda: op.target(*args, **kwargs))
            self.note_real_run(op, values, usage)
            return result

        return call

    def note_real_run(self, op: Op, values: Sequence[Value], usage: Usage | None) -> None:
        """Stores what a custom operator's first real run used. None means that measuring failed."""
        if not self.is_unknown(op, values) or (usage is None and meter.is_listening()):
            return  # In a backward pass it can be measured only once no watch has the profiler.
        key = _signature(op, values)
        self.revision += 1
        if usage is None:
            self._unmeasurable.add(key)
            return
        output_bytes = self._most_bytes([values[value] for value in op.writes])
        # If more than the outputs stayed alive, a library started up, and later runs will differ.
        is_typical = usage.kept_bytes <= output_bytes
        self._measurements.put(key, _measurement(usage, output_bytes, None), is_typical)

    def _of_loop(self, loop: Loop, trial_bytes: int) -> Cost:
        inner: list[Cost] = []

        def cost_of(op: Op, values: Sequence[Value]) -> Cost:
            inner.append(self.of(op, values, trial_bytes))
            return inner[-1]

        return Cost(*loop.cost(self.size, cost_of), all(cost.is_measured for cost in inner))

    def _most_workspace_bytes(self, op: Op, values: Sequence[Value], trial_bytes: int) -> int:
        """An upper bound on the workspace of an operator that has not been measured.

        The estimate for a convolution is loose. Half its batch may be small enough for a trial run,
        and twice that workspace is then a tighter bound.
        """
        guess_bytes = estimates.workspace_bytes(op, values)
        half = _at_half_batch(op, values)
        if half is None or not self.device_backend.kernels.scales_with_batch(
            estimates.kernel_call(op, values), estimates.kernel_call(*half)
        ):
            return guess_bytes
        return min(guess_bytes, 2 * self.of(*half, trial_bytes).workspace_bytes)

    def _try(
        self, key: str, op: Op, values: Sequence[Value], trial_bytes: int
    ) -> Measurement | None:
        """Gives the operator a trial run and caches the result. None if it cannot have one."""
        if key in self._unmeasurable or not is_safe_to_try(op):
            return None
        trial = Trial(op, values)
        left_bytes = trial_bytes - sum(map(self.size, trial.operands))
        if estimates.workspace_bytes(op, values) > left_bytes and (
            self._most_workspace_bytes(op, values, trial_bytes) > left_bytes
        ):
            return None
        output_bytes = self._most_bytes(trial.outputs)
        result = trial.run(self.device_backend, output_bytes, self._is_timed)
        if result is None:
            self._unmeasurable.add(key)
            return None
        found = _measurement(result.usage, output_bytes, result.seconds)
        self._measurements.put(key, found)
        return found

    def _most_bytes(self, outputs: Sequence[Value]) -> int:
        """The most that the allocator can report for these outputs.

        It rounds twice: a measured block may already be larger than its request, and the
        measurement rounds it up again.
        """
        return sum(self.device_backend.block_bytes(self.size(value)) for value in outputs)


def _measurement(usage: Usage, output_bytes: int, seconds: float | None) -> Measurement:
    """Takes the workspace to be the peak, less the blocks that the outputs were really given."""
    return Measurement(usage.peak_bytes - min(max(usage.kept_bytes, 0), output_bytes), seconds)


def _signature(op: Op, values: Sequence[Value]) -> str:
    """Returns a key that is equal for operators that run the same kernel on the same sizes."""

    def describe(layout: Layout) -> str:
        return f"{layout.dtype}{list(layout.shape)}{list(layout.stride)}{layout.device.type}"

    arguments = mapped(Ref, lambda ref: describe(ref.layout), (op.args, dict(op.kwargs)))
    name = str(op.target) if is_operator(op.target) else name_of(op.target)
    outputs = [describe(values[value].layout) for value in op.writes]
    return f"{name}{mapped(torch.Generator, type, arguments)} -> {outputs}"


def _at_half_batch(op: Op, values: Sequence[Value]) -> tuple[Op, list[Value]] | None:
    """Returns a convolution at half its batch, or None for other operators and for one image."""
    image = {"convolution": 0, "convolution_backward": 1}.get(name_of(op.target))
    if image is None or op.refs[0].layout.shape[0] < 2:
        return None

    def halved(layout: Layout) -> Layout:
        return layout._replace(shape=((layout.shape[0] + 1) // 2, *layout.shape[1:]))

    batches = (Ref(ref.value, halved(ref.layout), ref.offset_bytes) for ref in op.args[: image + 1])
    smaller = list(values)
    if op.outputs[0] is not None:
        layout = halved(values[op.outputs[0]].layout)
        smaller[op.outputs[0]] = Value(layout, layout.dense_bytes)
    return dataclasses.replace(op, args=(*batches, *op.args[image + 1 :])), smaller
