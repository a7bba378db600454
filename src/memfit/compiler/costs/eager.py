"""Estimates the cost of an uncaptured operator from a call that has just run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from memfit._torch.tensors import name_of
from memfit.compiler.costs import estimates
from memfit.compiler.fake_memory import as_op
from memfit.compiler.ir import Op, Value

_REMEMBERED = 2**12


class EagerCost(NamedTuple):
    """What one call of an operator takes, beside its inputs and outputs."""

    seconds: float
    workspace_bytes: int
    backward_bytes: int
    """What autograd's formula for it may allocate."""
    rnn_reserve_bytes: int
    """What it saves that fake tensors do not show."""
    data_growth: float


class EagerCosts:
    """Remembers the estimates, since making one takes ten times as long as a small kernel."""

    def __init__(self) -> None:
        self._known: dict[object, EagerCost] = {}

    def of(self, key: object, target: Any, args: Any, kwargs: Any, result: Any) -> EagerCost:
        """Calls with an equal `key` are taken to cost the same."""
        if (cost := self._known.get(key)) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            op, values = as_op(target, args, kwargs, result)
            cost = self._known[key] = EagerCost(
                estimates.seconds(op, values),
                estimates.workspace_bytes(op, values),
                estimates.backward_bytes(op, values),
                estimates.most_rnn_reserve_bytes(op, values),
                _growth_with_other_data(op, values),
            )
        return cost


def _growth_with_other_data(op: Op, values: Sequence[Value]) -> float:
    """Guesses by what factor other data could enlarge a step that has this operator.

    A mask may select everything next time. What follows from any other value is taken to double.
    """
    tags = op.target.tags  # type: ignore[attr-defined]
    if torch.Tag.data_dependent_output in tags:
        return 2.0
    masks = [ref.layout for ref in op.refs if ref.layout.dtype is torch.bool]
    if torch.Tag.dynamic_output_shape not in tags or (name_of(op.target) == "index" and not masks):
        return 1.0
    selected = values[op.writes[0]].layout.numel if op.writes else 1
    return max(op.refs[0].layout.numel / max(selected, 1), 1.0 if masks else 2.0)
