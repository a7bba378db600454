"""Makes a `Joint` with symbolic sizes from a lowered graph, and evaluates it at each length.

A template has the copies that make recomputation safe: of inputs that may change, and of gradients.
Which inputs to copy is decided at the largest sizes so far, and is safe at any size.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch

from memfit._torch.capture import NotCapturedError
from memfit._torch.layout import Layout
from memfit.compiler import kernels, purity
from memfit.compiler.early_gradients import with_early_gradients
from memfit.compiler.exposed_inputs import saved_by_eager, shielded
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.joint import Joint
from memfit.compiler.lower import Lowered
from memfit.compiler.numbers import Numbers, Scalar, Size, Varying, evaluated
from memfit.planner.graph import Rerun

SMALL_BYTES = 64 * 1024
"""The size up to which inputs without a gradient, such as running statistics, are copied.

Recomputation reads the copy, so it does no harm if the input changes before the backward pass.
"""
_STRUCTURE = (
    "given",
    "result_values",
    "checkpoints",
    "shared",
    "reached_by",
    "gradient_order",
    "gradient_batches",
)
"""The cached properties of a `Joint` that do not depend on its sizes."""


def template_of(
    lowered: Lowered, numbers: Numbers, args: Sequence[Any], own: Collection[int]
) -> Joint:
    """`own` has the positions of the arguments that this step has made."""
    values, ops = list(lowered.values), list(map(_as_seen, lowered.ops))
    gradients = _add_private_gradients(lowered, values, ops, args)
    if gradients:
        ops, copied = _inputs_to_copy(lowered, Evaluation(numbers).of(values), ops, args, own)
        ops = _reading_copies(copied, values, ops)
    joint = Joint(
        values=tuple(values),
        forward=tuple(op for op in ops if not op.is_backward),
        inputs=lowered.inputs,
        constants=lowered.constants,
        results=lowered.results,
        result_refs=lowered.result_refs,
        full_backward=tuple(op for op in ops if op.is_backward),
        tangents=lowered.tangents,
        gradients=gradients,
        capture=lowered.capture,
    )
    return with_early_gradients(joint)


def joint_at(template: Joint, numbers: Numbers, args: Sequence[Any]) -> Joint:
    """Returns the graph at the sizes of one call."""
    evaluation = Evaluation(numbers)
    names = ("values", "forward", "full_backward", "result_refs", "early")
    parts = {name: evaluation.of(getattr(template, name)) for name in names}
    layouts = ((parts["values"][v].layout, args[k]) for k, v in template.inputs.items())
    if not all(layout.same_as(Layout.of(argument)) for layout, argument in layouts):
        raise NotCapturedError("an input has other strides than it was traced with")
    joint = dataclasses.replace(
        template,
        **parts,
        numbers=tuple(evaluation.varying),
        template=template if evaluation.symbols else None,
        symbols=evaluation.symbols,
        _backwards={},
    )
    vars(joint).update({name: getattr(template, name) for name in _STRUCTURE})
    return joint


class Evaluation:
    """Replaces the symbolic numbers in parts of a template by their values in one call."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._known: dict[int, tuple[Any, Any]] = {}
        self._sizes: dict[Any, int] = {}
        self.varying: list[Varying] = []
        self.symbols: dict[Any, int | float] = {}
        """The symbols that have been replaced for good, with their values."""

    def of(self, part: Any) -> Any:
        """Returns the part itself if it has no symbolic number."""
        if not self._numbers:
            return part
        if type(part) is Size:
            if (size := self._sizes.get(part.expression)) is None:
                size = self._sizes[part.expression] = int(self._fixed(part.expression))
            return size
        if not isinstance(part, _PARTS):
            return part
        if (known := self._known.get(id(part))) is None:
            known = self._known[id(part)] = part, self._new(part)
        return known[1]

    def _fixed(self, expression: Any) -> Any:
        self.symbols |= {symbol: self._numbers[symbol] for symbol in expression.free_symbols}
        return evaluated(expression, self._numbers)

    def _new(self, part: Any) -> Any:
        if isinstance(part, Scalar):
            if not part.is_varying:
                return part.kind(self._fixed(part.expression))
            self.varying.append(Varying(part, self._numbers))
            return self.varying[-1]
        if isinstance(part, Ref):
            old: Any = part.layout, part.offset_bytes, part.views
        elif isinstance(part, Op):
            old = part.args, part.kwargs
        else:
            old = part.values() if isinstance(part, dict) else part
        new = [self.of(own) for own in old]
        if all(ours is theirs for ours, theirs in zip(new, old, strict=True)):
            # An operator is looked up with the values of its graph, so no two graphs share one.
            return dataclasses.replace(part) if isinstance(part, Op) else part
        if isinstance(part, Ref):
            return Ref(part.value, new[0], new[1], part.is_whole, new[2])
        if isinstance(part, Op):
            return dataclasses.replace(part, args=new[0], kwargs=new[1])
        if isinstance(part, dict):
            return dict(zip(part, new, strict=True))
        return part._make(new) if hasattr(part, "_make") else type(part)(new)


_PARTS = (tuple, list, dict, Ref, Op, Scalar)


def _as_seen(op: Op) -> Op:
    is_impure = op.rerun is Rerun.AFTER_FIRST and purity.kind_of(op) in purity.impure
    return dataclasses.replace(op, rerun=Rerun.NEVER) if is_impure else op


def _new_value(values: list[Value], layout: Layout, nbytes: int) -> int:
    values.append(Value(layout, nbytes))
    return len(values) - 1


def _add_private_gradients(
    lowered: Lowered, values: list[Value], ops: list[Op], args: Sequence[Any]
) -> dict[int, int]:
    """Copies each gradient to a storage of its own, since autograd may keep or change it.

    The copy is placed after the last other use of its source. There it can usually run in place
    and take the storage over, which costs nothing.
    """
    last_use = {v: k for k, op in enumerate(ops) for v in (*op.reads, *op.writes)}
    first_backward = sum(not op.is_backward for op in ops)
    placed = list(enumerate(ops))
    gradients = {}
    for index, ref in lowered.gradients.items():
        like = values[lowered.inputs[index]].layout if args[index].is_leaf else ref.layout
        layout = like if like.is_dense else like.contiguous()
        gradients[index] = _new_value(values, layout, layout.dense_bytes)
        copy = Op(kernels.relayout, (ref, layout), {}, (gradients[index],), is_backward=True)
        placed.append((max(last_use.get(ref.value, 0), first_backward), copy))
    ops[:] = [op for _, op in sorted(placed, key=lambda pair: pair[0])]
    return gradients


def _inputs_to_copy(
    lowered: Lowered,
    values: Sequence[Value],
    ops: list[Op],
    args: Sequence[Any],
    own: Collection[int],
) -> tuple[list[Op], list[int]]:
    """Finds the inputs that may change before the backward pass, and that it could read."""
    changed, inputs = {result.writes_input for result in lowered.results}, lowered.inputs
    parameters = {v for k, v in inputs.items() if isinstance(args[k], torch.nn.Parameter)}
    saved = saved_by_eager(ops, parameters)
    copied, exposed = set(), set()
    for index, value in inputs.items():
        is_small = values[value].layout.span_bytes <= SMALL_BYTES
        is_state = not (args[index].requires_grad or value in parameters)
        is_trained = value in parameters and index in lowered.gradients
        is_exposed = not (is_trained or value in saved or index in own)
        if index in changed or (is_small and is_state):
            copied.add(value)
        elif is_exposed:
            exposed.add(value)
    ops, worth_copying = shielded(ops, values, exposed, saved)
    read = {value for op in ops for value in op.reads}
    return ops, sorted((copied | worth_copying) & read)


def _reading_copies(inputs: Sequence[int], values: list[Value], ops: list[Op]) -> list[Op]:
    """Makes operators read a copy of each of these values.

    Recomputation must see an input as the forward pass saw it. That matters most for running
    statistics, which the forward pass itself updates.
    """
    copies, snapshots = {}, []
    for value in inputs:
        layout = values[value].layout
        copies[value] = _new_value(values, layout, layout.span_bytes)
        ref = Ref(value, layout)
        snapshots.append(Op(kernels.snapshot, (ref,), {}, (copies[value],), Rerun.NEVER))

    def redirect(ref: Ref) -> Ref:
        return dataclasses.replace(ref, value=copies.get(ref.value, ref.value))

    def redirected(op: Op) -> Op:
        if copies.keys().isdisjoint(op.reads):
            return op
        args, kwargs = mapped(Ref, redirect, (op.args, op.kwargs))
        return dataclasses.replace(op, args=args, kwargs=kwargs)

    return [*snapshots, *map(redirected, ops)]
