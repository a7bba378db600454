"""Carries a call's plan over to the same graph at smaller sizes.

A schedule is an order of operators, which is valid at any size, and holds less where every value
is smaller. So one plan serves a range of lengths, and only the sizes in its programs change.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from memfit.compiler import kernels
from memfit.compiler.execute import OpRun, run_of
from memfit.compiler.ir import Op
from memfit.compiler.joint import Joint
from memfit.compiler.program import has_same_source
from memfit.compiler.slicing.loop import Loop
from memfit.compiler.slicing.resizing import LoopResizer, with_programs_of
from memfit.scheduling.programs import CallPlan


class _MismatchError(Exception):
    """An operator would need more memory at these sizes, or has no counterpart."""


class _Resizer:
    """Finds, for each operator of one graph, its counterpart at other sizes."""

    def __init__(self, planned: Joint, joint: Joint) -> None:
        # It is stored under `joint`, which it must not keep alive.
        self.planned, self._joint = planned, weakref.proxy(joint)
        self._ops = dict(zip(planned.ops, joint.ops, strict=True))
        self._loops = LoopResizer(planned.values, self._joint, self._ops)
        self._runs: dict[tuple[Op, Callable[..., object]], OpRun] = {}
        self._plans: dict[CallPlan, CallPlan | None] = {}

    def plan(self, plan: CallPlan) -> CallPlan | None:
        if plan not in self._plans:
            pruned = (own.backward(plan.tangents).ops for own in (self.planned, self._joint))
            self._ops.update(zip(*pruned, strict=True))
            try:
                forward, backward = (
                    own.with_items(self._item) for own in (plan.forward, plan.backward)
                )
                self._plans[plan] = dataclasses.replace(plan, forward=forward, backward=backward)
            except _MismatchError:
                self._plans[plan] = None
        return self._plans[plan]

    def _item(self, planned: Any) -> Any:
        """An item that is no run of an operator is a compiled piece."""
        item = self._run(planned) if isinstance(planned, OpRun) else planned.at(self._joint)
        if item is None:
            raise _MismatchError
        return item

    def _run(self, planned: OpRun) -> OpRun:
        if (run := self._runs.get((planned.op, planned.call))) is None:
            if not has_same_source(run := self._counterpart(planned), planned):
                raise _MismatchError
            self._runs[planned.op, planned.call] = run
        return run

    def _counterpart(self, planned: OpRun) -> OpRun:
        is_loop, values = isinstance(planned.op.target, Loop), self._joint.values
        op = self._loops.resized(planned.op) if is_loop else self._ops[planned.op]
        if op is None:
            raise _MismatchError
        if planned.call is planned.op.target or kernels.is_custom_op(op.target):
            return run_of(op, values, op.target)
        if isinstance(planned.call, Loop):
            return run_of(op, values, with_programs_of(planned.call, op))
        if planned.call not in kernels.in_place_forms(op, values).values():
            raise _MismatchError
        return run_of(op, values, planned.call)


_resizers = weakref.WeakKeyDictionary[Joint, _Resizer]()


def resized(plan: CallPlan, planned: Joint, joint: Joint) -> CallPlan | None:
    """Returns the plan that was made for `planned` at the sizes of `joint`, which is within it."""
    if joint is planned:
        return plan
    resizer = _resizers.get(joint)
    if resizer is None or resizer.planned is not planned:
        resizer = _resizers[joint] = _Resizer(planned, joint)
    return resizer.plan(plan)
