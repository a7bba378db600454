"""Which operators Inductor will make one kernel of, so that a plan for it knows what is free.

A value inside such a kernel is never allocated, and costs no memory traffic. This only predicts:
the generated code is still rehearsed, and a plan that it breaks is not used.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from memfit._torch.tensors import name_of
from memfit.compiler import estimates, kernels
from memfit.compiler.ir import Op, Value
from memfit.planner.graph import Rerun

_POINTWISE = kernels.ELEMENTWISE | frozenset(
    """_to_copy apply_mask clone eq ge gt hardtanh le lerp logical_and logical_not logical_or lt
    maximum minimum mse_loss_backward native_dropout_backward ne relayout rsub select_backward
    slice_backward where""".split()  # noqa: SIM905
)
_END_POINTWISE = frozenset(
    """_log_softmax_backward_data _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _softmax_backward_data native_batch_norm
    native_group_norm native_layer_norm upsample_nearest2d""".split()  # noqa: SIM905
)
"""Their last stage joins the kernel of what reads them."""
_READ_ONCE = frozenset({"amax", "amin", "cat", "mean", "sum"})
"""What they read is worked out inside their kernel."""


class Kernel(NamedTuple):
    ops: tuple[Op, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    seconds: float


def fused(
    ops: Sequence[Op], values: Sequence[Value], needed: Collection[int]
) -> dict[Op, Kernel | None]:
    """Each kernel under its last operator, and None under its others. `needed` must be made."""
    readers: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        for value in op.reads:
            readers[value].append(index)
    last: dict[int, int] = {}
    members: dict[int, list[Op]] = defaultdict(list)
    for index, op in reversed(list(enumerate(ops))):
        name = name_of(op.target)
        is_pure = op.rerun is Rerun.FREELY and op.writes and not kernels.is_foreign(op.target)
        if not is_pure or name not in _POINTWISE | _END_POINTWISE | _READ_ONCE:
            continue
        main, *others = op.writes
        ends = {last.get(reader) for reader in readers[main]}
        end = ends.pop() if len(ends) == 1 else None
        if (
            end is None
            or main in needed
            or name in _READ_ONCE
            or any(reader <= end for value in others for reader in readers[value])
            or any(_is_stretched(ops[reader], main, values) for reader in readers[main])
        ):
            end = index
        members[end].insert(0, op)
        if name not in _END_POINTWISE:
            last[index] = end

    found: dict[Op, Kernel | None] = {}
    for own in members.values():
        found |= dict.fromkeys(own[:-1])
        found[own[-1]] = _kernel(own, values)
    return found


def _is_stretched(reader: Op, value: int, values: Sequence[Value]) -> bool:
    """A value that is broadcast is worth a buffer of its own."""
    return values[reader.writes[0]].layout.numel > 2 * values[value].layout.numel


def _kernel(ops: Sequence[Op], values: Sequence[Value]) -> Kernel:
    inner = {op.writes[0] for op in ops[:-1]}
    refs = dict.fromkeys(ref for op in ops for ref in op.refs if ref.value not in inner)
    writes = tuple(value for op in ops[::-1] for value in op.writes if value not in inner)
    layouts = [*(ref.layout for ref in refs), *(values[value].layout for value in writes)]
    reads = tuple(dict.fromkeys(ref.value for ref in refs))
    return Kernel(tuple(ops), reads, writes, estimates.fused_seconds(ops, layouts, values))
