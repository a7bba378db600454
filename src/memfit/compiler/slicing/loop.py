"""An operator that runs a short program once for each slice of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from memfit._torch.layout import Layout
from memfit._torch.modes import is_dry_run
from memfit.compiler.execute import CallState, OpRun, footprints
from memfit.compiler.ir import Op, Value
from memfit.compiler.joint import Joint
from memfit.compiler.program import Program
from memfit.device.lookup import backend_of

_PYTHON_SECONDS = 1.5e-5
"""The interpreter's overhead for each operator of each slice."""


class SliceView(NamedTuple):
    """A value of a loop's body that is a view of one of the loop's tensors."""

    value: int
    tensor: int
    """An index into the loop's arguments followed by its outputs."""
    layout: Layout
    pitch: int
    """The elements from one row to the next, or 0 if every slice sees the same view."""


class Output(NamedTuple):
    """An output of a loop. The slices either fill its rows or add to it."""

    layout: Layout
    sum_dtype: torch.dtype | None = None
    """The dtype of the running sum, if the slices add to it. Half precision sums in float32."""
    divisor: int = 1
    """What the sum is divided by at the end, to give a mean."""
    divided_by: int | None = None
    """The index of another output to divide by instead, such as a loss's total weight."""

    @property
    def summed(self) -> Layout:
        return self.layout._replace(dtype=self.sum_dtype or self.layout.dtype)


@dataclass(frozen=True, eq=False)
class Body:
    """The program that a loop runs for its slices of one size."""

    joint: Joint
    runs: Sequence[OpRun]
    windows: tuple[SliceView, ...]
    starts: range
    """The first row of each slice."""
    program: Program
    """What really runs: `runs`, or the pieces that a backend has compiled from them."""


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The target of an `Op` that runs several operators slice by slice."""

    bodies: tuple[Body, ...]
    """One body, and a second for the last slice if that has another size."""
    outputs: tuple[Output, ...]
    ops: tuple[Op, ...]
    """The graph's own operators that it stands for."""
    recipe: Any
    """What `rewrite` needs to build it again at other sizes."""
    __name__ = "slices"
    returns_list = True

    @property
    def slices(self) -> int:
        return sum(len(body.starts) for body in self.bodies)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        if is_dry_run():
            return [output.layout.empty() for output in self.outputs]
        results = [output.summed.empty() for output in self.outputs]
        for result, output in zip(results, self.outputs, strict=True):
            if output.sum_dtype is not None:
                result.zero_()
        for body in self.bodies:
            _run(body, (*arguments, *results))
        for result, output in zip(results, self.outputs, strict=True):
            if output.divided_by is not None or output.divisor != 1:
                other = output.divided_by
                result.div_(output.divisor if other is None else results[other])
        return [
            result if result.dtype is output.layout.dtype else output.layout.empty().copy_(result)
            for result, output in zip(results, self.outputs, strict=True)
        ]

    def sums_bytes(self, size: Callable[[Value], int]) -> int:
        """The bytes of the float32 sums that it holds from start to end, beside its outputs."""
        wider = (output.summed for output in self.outputs if output.summed != output.layout)
        return sum(size(Value(layout, layout.dense_bytes)) for layout in wider)

    def cost(
        self, size: Callable[[Value], int], cost_of: Callable[[Op, Sequence[Value]], Sequence[Any]]
    ) -> tuple[float, int]:
        """Returns the loop's seconds and workspace bytes.

        `cost_of` returns a sequence that starts with the same two numbers for one operator.
        """
        seconds, peak_bytes = 0.0, 0
        for body in self.bodies:
            costs = [cost_of(run.op, body.joint.values) for run in body.runs]
            seconds += len(body.starts) * sum(cost[0] + _PYTHON_SECONDS for cost in costs)
            held = footprints(body.runs, body.joint.values, size)
            peaks = (own.during_bytes + cost[1] for own, cost in zip(held, costs, strict=True))
            peak_bytes = max(peak_bytes, *peaks)
        return seconds, peak_bytes + self.sums_bytes(size)


def stood_for(op: Op) -> tuple[Op, ...]:
    """Returns the operators that a loop stands for, or else the operator itself."""
    return op.target.ops if isinstance(op.target, Loop) else (op,)


def is_aligned(op: Op, loop: Loop) -> bool:
    """Whether every slice of the loop's tensors starts at an aligned address.

    On a GPU, generated code copies a misaligned input, and a dry run would not show that copy.
    """
    offsets = [(ref.layout.device, ref.offset_bytes) for ref in op.refs]
    for body in loop.bodies:
        for _, _, layout, pitch in body.windows:
            offsets += ((layout.device, k * pitch * layout.dtype.itemsize) for k in body.starts)
    return not any(n % backend_of(device).kernels.input_alignment_bytes for device, n in offsets)


def _run(body: Body, tensors: Sequence[torch.Tensor]) -> None:
    for start in body.starts:
        state = CallState()
        for value, number, layout, pitch in body.windows:
            offset = tensors[number].storage_offset() + start * pitch
            state.tensors[value] = tensors[number].as_strided(layout.shape, layout.stride, offset)
        body.program.run(state)
