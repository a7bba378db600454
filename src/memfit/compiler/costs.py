"""What each operator costs in time and workspace: measured where the budget has room to."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from memfit._torch import meter
from memfit._torch.modes import is_rehearsal, without_autocast, without_modes
from memfit._torch.tensors import convolution_kernel, is_mutating, is_operator, name_of
from memfit.compiler import estimates, kernels
from memfit.compiler.execute import State, generator_state, run_of, set_generator_state
from memfit.compiler.ir import Layout, Op, Ref, Value, allocated_bytes, mapped
from memfit.compiler.measurements import Measurement, measurements_for
from memfit.compiler.slicing.loop import Loop

COST_SOURCES = ("model", "measure")


class Cost(NamedTuple):
    seconds: float
    workspace_bytes: int
    is_measured: bool
    """Whether the workspace is."""


class Costs:
    def __init__(self, device: torch.device, source: str) -> None:
        self.device = device
        self.revision = 0
        """Rises whenever a cost that was given out may have changed."""
        self._timed = source == "measure"
        self._measurements = measurements_for(device)
        self._unmeasurable: set[str] = set()

    def size(self, value: Value) -> int:
        """What a value takes of the budget."""
        on_device = value.layout.device == self.device
        return allocated_bytes(value.nbytes, self.device) if on_device else 0

    def of(self, op: Op, values: Sequence[Value], room_bytes: int) -> Cost:
        """Runs a stand-in for the operator once, if even the high estimate fits `room_bytes`."""
        if isinstance(op.target, Loop):
            return self._of_loop(op.target, room_bytes)
        key = _signature(op, values)
        found = self._measurements.get(key)
        if found is None or (self._timed and found.seconds is None):
            found = self._probe(key, op, values, room_bytes) or found
        seconds = found.seconds if found and self._timed else None
        if seconds is None:
            seconds = estimates.seconds(op, values)
        if found is None:
            return Cost(seconds, self._most_workspace_bytes(op, values, room_bytes), False)
        return Cost(seconds, found.workspace_bytes + estimates.generator_bytes(op), True)

    def _of_loop(self, loop: Loop, room_bytes: int) -> Cost:
        inner: list[Cost] = []

        def cost_of(op: Op, values: Sequence[Value]) -> Cost:
            inner.append(self.of(op, values, room_bytes))
            return inner[-1]

        return Cost(*loop.cost(self.size, cost_of), all(cost.is_measured for cost in inner))

    def is_unknown(self, op: Op, values: Sequence[Value]) -> bool:
        """A custom operator that has never been seen to run."""
        if not kernels.is_foreign(op.target):
            return False
        key = _signature(op, values)
        return self._measurements.get(key) is None and key not in self._unmeasurable

    def watched(self, op: Op, values: Sequence[Value]) -> Callable[..., Any]:
        """The operator, measured on its first real run: a probe would repeat its effects."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_rehearsal() or not self.is_unknown(op, values):
                return op.target(*args, **kwargs)
            result, peak_bytes = meter.metered(self.device, lambda: op.target(*args, **kwargs))
            self.saw(op, values, peak_bytes)
            return result

        return call

    def saw(self, op: Op, values: Sequence[Value], peak_bytes: int | None) -> None:
        """Takes note of a custom operator's real run."""
        if self.is_unknown(op, values):
            outputs = [values[value] for value in op.writes]
            self._record(_signature(op, values), outputs, peak_bytes, None)
            self.revision += 1

    def _most_workspace_bytes(self, op: Op, values: Sequence[Value], room_bytes: int) -> int:
        """A convolution's estimate is loose, and half its batch may be small enough to measure."""
        guess_bytes = estimates.workspace_bytes(op, values)
        half = _half_batch(op, values)
        if half is None:
            return guess_bytes
        return min(guess_bytes, 2 * self.of(*half, room_bytes).workspace_bytes)

    def _probe(
        self, key: str, op: Op, values: Sequence[Value], room_bytes: int
    ) -> Measurement | None:
        is_assertion = not op.writes and not is_mutating(op.target)
        if key in self._unmeasurable or kernels.is_foreign(op.target) or is_assertion:
            return None
        stand_in, inputs = _on_own_inputs(op, len(values))
        # Where a plan can run it in place, no room is certain for an output beside its input.
        in_place = next(iter(kernels.in_place_forms(op, values).values()), None)
        fresh = () if in_place else op.writes
        operands = [*inputs.values(), *(values[value] for value in fresh)]
        left_bytes = room_bytes - sum(map(self.size, operands))
        if estimates.workspace_bytes(op, values) > left_bytes and (
            self._most_workspace_bytes(op, values, room_bytes) > left_bytes
        ):
            return None
        run = run_of(stand_in, values, in_place or op.target, op.writes)
        draws = generator_state(op.draws_on) if op.draws_on else None
        try:
            with without_modes(), without_autocast(), torch.no_grad():
                state = State({number: _filled(value.layout) for number, value in inputs.items()})
                _, peak_bytes = meter.metered_aside(self.device, lambda: run(state))
                seconds = self._time(lambda: run(state)) if self._timed else None
        except Exception:  # Stand-in inputs do not suit every operator.
            peak_bytes = seconds = None
        finally:
            if op.draws_on and draws is not None:
                set_generator_state(op.draws_on, draws)
        return self._record(key, [values[value] for value in fresh], peak_bytes, seconds)

    def _record(
        self, key: str, outputs: Sequence[Value], peak_bytes: int | None, seconds: float | None
    ) -> Measurement | None:
        if peak_bytes is None:
            self._unmeasurable.add(key)
            return None
        output_bytes = sum(value.nbytes for value in outputs if self.size(value))
        found = Measurement(
            allocated_bytes(max(peak_bytes - output_bytes, 0), self.device), seconds
        )
        self._measurements.put(key, found)
        return found

    def _time(self, call: Callable[[], None]) -> float:
        """The best of three runs, or of one if that is long enough to trust."""
        times: list[float] = []
        while len(times) < 3 and sum(times) < 0.05:
            times.append(seconds_of(self.device, call))
        return min(times)


def seconds_of(device: torch.device, call: Callable[[], object]) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    call()
    wait(device)
    return time.perf_counter() - start


def _signature(op: Op, values: Sequence[Value]) -> str:
    """Equal for operators that run the same kernel on the same sizes."""

    def describe(layout: Layout) -> str:
        return f"{layout.dtype}{list(layout.shape)}{list(layout.stride)}{layout.device.type}"

    arguments = mapped(Ref, lambda ref: describe(ref.layout), (op.args, dict(op.kwargs)))
    name = str(op.target) if is_operator(op.target) else name_of(op.target)
    outputs = [describe(values[value].layout) for value in op.writes]
    return f"{name}{mapped(torch.Generator, type, arguments)} -> {outputs}"


def _on_own_inputs(op: Op, first_free: int) -> tuple[Op, dict[int, Value]]:
    """`op` on new inputs that just cover its views, and drawing from no generator of the user's."""
    groups: dict[tuple[int, torch.dtype], list[Ref]] = {}
    for ref in op.refs:
        groups.setdefault((ref.value, ref.layout.dtype), []).append(ref)
    inputs: dict[int, Value] = {}
    moved: dict[Ref, Ref] = {}
    for number, refs in enumerate(groups.values(), first_free):
        start = min(ref.offset_bytes for ref in refs)
        nbytes = max(ref.offset_bytes + ref.layout.span_bytes for ref in refs) - start
        flat = refs[0].layout._replace(
            shape=(nbytes // refs[0].layout.dtype.itemsize,), stride=(1,)
        )
        inputs[number] = Value(flat, nbytes)
        moved |= {ref: Ref(number, ref.layout, ref.offset_bytes - start, False) for ref in refs}
    args, kwargs = mapped(Ref, moved.__getitem__, (op.args, op.kwargs))
    args, kwargs = mapped(torch.Generator, lambda own: own.clone_state(), (args, kwargs))
    return Op(op.target, args, kwargs, op.outputs), inputs


def _half_batch(op: Op, values: Sequence[Value]) -> tuple[Op, list[Value]] | None:
    """A convolution on the CPU at half its batch, if that runs the same kernel.

    cuDNN chooses its algorithm by the batch too, and does not say which.
    """
    image = {"convolution": 0, "convolution_backward": 1}.get(name_of(op.target))
    if image is None or op.refs[0].layout.device.type != "cpu" or op.refs[0].layout.shape[0] < 2:
        return None

    def halved(layout: Layout) -> Layout:
        return layout._replace(shape=((layout.shape[0] + 1) // 2, *layout.shape[1:]))

    whole, weight = (ref.layout for ref in op.args[image : image + 2])
    settings = op.args[image + 3 : image + 9]
    kinds = {
        convolution_kernel(it.shape, weight.shape, it.dtype, settings)
        for it in (whole, halved(whole))
    }
    if len(kinds) > 1:
        return None
    batches = (Ref(ref.value, halved(ref.layout), ref.offset_bytes) for ref in op.args[: image + 1])
    smaller = list(values)
    if op.outputs[0] is not None:
        layout = halved(values[op.outputs[0]].layout)
        smaller[op.outputs[0]] = Value(layout, layout.dense_bytes)
    return dataclasses.replace(op, args=(*batches, *op.args[image + 1 :])), smaller


def _filled(layout: Layout) -> torch.Tensor:
    """Zero is a valid index, and a half a valid probability, root and divisor."""
    return layout.empty().fill_(0.5 if layout.dtype.is_floating_point else 0)
