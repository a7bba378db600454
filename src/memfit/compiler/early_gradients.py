"""Moves the backward pass of a wide layer and its loss into the forward pass.

In slices, the backward pass would compute the logits again. But where the only gradient that can
arrive is a scalar's, all that follows from it is linear in it. So those operators run in the
forward pass with a gradient of 1, on the same slices, and the backward pass only scales their
results. Hand-written chunked losses do the same.
"""

import dataclasses
from collections.abc import Sequence

import torch

from memfit._torch import op_traits
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import name_of
from memfit.compiler import kernels
from memfit.compiler.ir import Op, Ref, mapped
from memfit.compiler.joint import Early, Joint
from memfit.compiler.large_outputs import LEAST_WIDENING
from memfit.planner.graph import Rerun

_LINEAR_IN_FIRST = frozenset(
    """_log_softmax_backward_data _softmax_backward_data _to_copy clone div neg new_zeros
    nll_loss_backward slice_backward sum tanh_backward""".split()  # noqa: SIM905
)
_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
"""A float16 gradient would underflow before a `GradScaler`'s factor had reached it."""


def with_early_gradients(joint: Joint) -> Joint:
    """Adds the other form of the two passes, if the graph has a scalar loss on a wide layer."""
    losses = [k for k, value in joint.tangents.items() if not joint.values[value].layout.shape]
    if len(losses) != 1:
        return joint
    tangent, backward = joint.tangents[losses[0]], joint.backward(losses).ops[len(joint.forward) :]
    if not (moved := _head_of(joint, backward, tangent)):
        return joint
    values, renamed = list(joint.values), dict[int, int]()

    def fresh(value: int) -> int:
        values.append(values[value])
        return len(values) - 1

    def rename(ref: Ref) -> Ref:
        return dataclasses.replace(ref, value=renamed.get(ref.value, ref.value))

    def early(op: Op, **changes: object) -> Op:
        return dataclasses.replace(op, is_backward=False, sequence=None, **changes)  # type: ignore[arg-type]

    layout = values[tangent].layout
    renamed[tangent] = fresh(tangent)
    forward = [
        early(moved[0], target=kernels.ones, args=(layout,), kwargs={}, outputs=(renamed[tangent],))
    ]
    for op in moved:
        if name_of(op.target) == "nll_loss_backward":
            # The forward loss gives this sum only once it has seen all its slices.
            _, _, labels, weight, _, ignored, total = op.args
            renamed[total.value] = fresh(total.value)
            args, outputs = (labels, weight, ignored, total.layout), (renamed[total.value],)
            forward.append(early(op, target=kernels.label_weight, args=args, outputs=outputs))
        renamed |= {value: fresh(value) for value in op.writes}
        args, kwargs = mapped(Ref, rename, (op.args, op.kwargs))
        written = tuple(None if value is None else renamed[value] for value in op.outputs)
        forward.append(early(op, args=args, kwargs=kwargs, outputs=written))

    rest = [op for op in backward if op not in moved]
    read, factor = {value for op in rest for value in op.reads}, Ref(tangent, layout)
    scaling = []
    for op in (op for op in moved if op.writes[0] in read):
        value, own = op.writes[0], values[op.writes[0]].layout
        operands = Ref(renamed[value], own), factor, own
        scaling.append(Op(kernels.scaled, operands, {}, (value,), **op.place))
    both = Early(losses[0], tuple(forward), (*scaling, *rest))
    return dataclasses.replace(joint, values=tuple(values), early=both, _backwards={})


def _head_of(joint: Joint, backward: Sequence[Op], tangent: int) -> list[Op] | None:
    """Returns the operators from the tangent up to the wide layer's products, if they can move."""
    values = joint.values
    products = [op for op in joint.forward if op_traits.has(name_of(op.target), Trait.PRODUCT)]
    if not products or len((output := values[products[-1].writes[0]].layout).shape) != 2:
        return None
    if int(output.shape[1]) < LEAST_WIDENING * int(products[-1].refs[-1].layout.shape[0]):
        return None

    def is_wide(value: int) -> bool:
        return 2 * int(values[value].layout.numel) >= int(output.numel)

    late = set(products[-1].writes)
    """The forward values that need the logits."""
    for op in joint.forward:
        late.update(op.writes if not late.isdisjoint(op.reads) else ())
    of_backward = {value for op in backward for value in op.writes}
    moved, following, ended = list[Op](), {tangent}, set[int]()
    for op in (op for op in backward if not following.isdisjoint(op.reads)):
        own = [ref.value in following for ref in op.refs]
        refs = op.refs[:-1] if name_of(op.target) == "nll_loss_backward" else op.refs
        others = {ref.value for ref in refs} - following
        is_product = name_of(op.target) == "mm"
        is_exact = all(values[value].layout.dtype in _DTYPES for value in op.writes)
        waits = any(value in late and not is_wide(value) for value in others)
        if waits or others & of_backward or not (is_exact and _is_linear(op, own)):
            return None
        width = values[op.writes[0]].layout.shape[-1:]
        reduces = name_of(op.target) == "sum" and is_wide(op.reads[0]) and width == output.shape[1:]
        (ended if is_product or reduces else following).update(op.writes)
        moved.append(op)
    return moved if ended else None


def _is_linear(op: Op, follows: Sequence[bool]) -> bool:
    """Whether it is linear in the arguments that follow from the tangent."""
    name = name_of(op.target)
    if op.rerun is not Rerun.FREELY or len(op.writes) != 1 or op.kwargs.get("rounding_mode"):
        return False
    if name in ("mul", "mm"):
        return sum(follows) == 1
    if name in ("add", "sub"):
        return list(follows) == [True, True]
    if name in ("scatter", "scatter_add"):
        return list(follows) == [True, False, True]
    return (
        name in _LINEAR_IN_FIRST
        and isinstance(op.args[0], Ref)
        and follows[0]
        and sum(follows) == 1
    )
