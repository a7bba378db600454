"""Runs a function of rows over a recipe, slice by slice, and gives autograd its gradients.

The backward pass computes each slice again. A scalar loss makes its gradients in the forward pass
instead, as a hand-written chunked loss does, and scales them when its own gradient arrives.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import Function

from memfit._torch import hooks, modes
from memfit.deferred.recipe import (
    Evaluation,
    Node,
    Operand,
    OwningStep,
    Product,
    Rows,
    View,
    ingredients,
    wide,
)

_OWN_COPIES = 2
"""The function is allowed this many float32 copies of a slice, and as many for its gradient."""


@dataclass(eq=False)
class RowFunction:
    """A function that takes some rows of each part, and returns tensors with as many rows."""

    function: Callable[..., Sequence[torch.Tensor]]
    parts: Sequence[Any]
    shape: tuple[int, ...]
    """The arrangement of the rows."""
    divisor: torch.Tensor | int | None = None
    """If there is one, the only result is the sum of all rows divided by it."""
    picked: torch.Tensor | None = None
    """The rows that add to such a sum, if some are known not to."""
    _at_once: int = field(default=1, init=False)

    def __post_init__(self) -> None:
        self.nodes = [own for own in ingredients(self.parts) if isinstance(own, Node)]
        self.operands = [own for own in ingredients(self.parts) if isinstance(own, Operand)]
        reached = ingredients(self.parts, needs_gradient=True) if torch.is_grad_enabled() else []
        self.differentiated = [own for own in reached if isinstance(own, Operand)]
        self.owner: OwningStep = self.nodes[0].owner
        kind = self.nodes[0].device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) if self.picked is None else len(self.picked)

    @property
    def is_early(self) -> bool:
        """A float16 gradient would underflow before a `GradScaler`'s factor had reached it."""
        is_half = any(node.dtype is torch.float16 for node in self.nodes)
        return self.divisor is not None and bool(self.differentiated) and not is_half

    def run(self, work: Callable[[], Any], result_bytes: int = 0) -> Any:
        """Chooses the size of the slices, and calls `work` as one operator of the step."""
        for operand in self.operands:
            operand.check(self.owner.has_gone_backward and modes.backward_pass_id() < 0)
        widest = max(node.width * wide(node.dtype).itemsize for node in self.nodes)
        row_bytes = sum(node.width * node.dtype.itemsize for node in self.nodes)
        row_bytes += _OWN_COPIES * widest * (2 if self.differentiated else 1)
        products = [node for node in self.nodes if isinstance(node, Product)]
        casts = (node for node in products if node.weight.value.dtype is not node.dtype)
        fixed_bytes = result_bytes + sum(n.weight.value.numel() * n.dtype.itemsize for n in casts)
        fixed_bytes += sum(gradient_bytes(own.value, own, products) for own in self.differentiated)
        self._at_once = self.owner.rows_at_once(self.rows, row_bytes, fixed_bytes)
        gradients_bytes = _OWN_COPIES * widest * math.prod(self.shape) * bool(self.differentiated)
        self.owner.note_avoided(
            gradients_bytes + sum(node.uncounted_bytes() for node in self.nodes)
        )
        inputs = [operand.given for operand in self.operands]
        return self.owner.run(work, inputs, fixed_bytes + self._at_once * row_bytes)

    def apply(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        with torch.autocast(*self._autocast, cache_enabled=False):
            results = self.function(*arguments)
        if self.divisor is None:
            return results
        return [results[0].sum(dtype=wide(results[0].dtype)) / self.divisor]

    def values(self) -> list[torch.Tensor]:
        evaluation, wholes = Evaluation(), list[torch.Tensor]()
        with torch.no_grad():
            for rows in self._slices():
                self._collect(wholes, self.apply(evaluation.arguments(self.parts, rows)), rows)
        return wholes

    def gradients(self, tangents: Sequence[Any] | None) -> tuple[list[torch.Tensor], list[Any]]:
        """Returns the results and the gradients. Without tangents, the one result's is 1."""
        evaluation, wholes = Evaluation(self.differentiated), list[torch.Tensor]()
        leaves = list(evaluation.leaves.values())
        for rows in self._slices():
            with torch.enable_grad():
                results = self.apply(evaluation.arguments(self.parts, rows))
            if tangents is None:
                self._collect(wholes, [results[0].detach()], rows)
            own = [t if t is None or not t.dim() else t[rows] for t in tangents or [None]]
            wanted = [k for k, t in enumerate(own) if t is not None or tangents is None]
            # Autograd's own thread could be the last to hold a result, and free it late and unseen.
            on_this_thread = torch.autograd.set_multithreading_enabled(False)
            with on_this_thread, hooks.unwatched(), modes.without_autocast():
                ends, seeds = [results[k] for k in wanted], [own[k] for k in wanted]
                found = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
            for operand, gradient in zip(self.differentiated, found, strict=True):
                if gradient is not None:
                    evaluation.add(operand, gradient)
            del results, ends, found
        return wholes, [evaluation.sums.pop(operand, None) for operand in self.differentiated]

    def _slices(self) -> Iterator[Rows]:
        for start in range(0, self.rows or 1, self._at_once):
            rows = slice(start, min(start + self._at_once, self.rows))
            yield rows if self.picked is None else self.picked[rows]
            if modes.is_dry_run():  # The first slice has shown all that the others would.
                return

    def _collect(
        self, wholes: list[torch.Tensor], parts: Sequence[torch.Tensor], rows: Rows
    ) -> None:
        if self.divisor is not None:
            wholes[:] = [wholes[0] + parts[0] if wholes else parts[0]]
            return
        wholes += (part.new_empty((self.rows, *part.shape[1:])) for part in parts[len(wholes) :])
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part


def gradient_bytes(tensor: torch.Tensor, operand: Operand, products: Sequence[Product]) -> int:
    """The sum in float32, and beside it one slice's share, which a float32 weight does without."""
    is_direct = any(own.weight is operand and wide(own.dtype) is own.dtype for own in products)
    return tensor.numel() * wide(tensor.dtype).itemsize + (0 if is_direct else 2 * tensor.nbytes)


def dense(view: View) -> torch.Tensor:
    """Computes all of a view, as a matrix."""
    with torch.no_grad():
        by_rows = RowFunction(lambda rows: [rows], [view], view.shape)
    nbytes = by_rows.rows * view.width * view.node.dtype.itemsize
    return by_rows.run(lambda: (by_rows.values(), ()), nbytes)[0]


def in_slices(
    by_rows: RowFunction,
    given: Sequence[torch.Tensor],
    is_asked: Callable[[], bool],
    whole: Callable[..., Any],
) -> Sequence[torch.Tensor]:
    """Runs a function of rows under autograd.

    Its gradients skip the deferred tensors, and go straight to the recipe's operands. But if the
    program `is_asked` for the gradient of one, they go to the tensors that the function was
    `given`, from a second run of it on `whole` tensors.
    """
    if not by_rows.differentiated:
        return by_rows.run(lambda: (by_rows.values(), ()))
    call = _Call(by_rows, given, is_asked, whole)
    sources = (operand.source for operand in by_rows.differentiated)
    return by_rows.run(lambda: (_InSlices.apply(call, *given, *sources), call.early or ()))


@dataclass(eq=False)
class _Call:
    by_rows: RowFunction
    given: Sequence[torch.Tensor]
    is_asked: Callable[[], bool]
    whole: Callable[..., Any]
    early: list[Any] | None = None

    def gradients(self, tangents: Sequence[Any]) -> list[Any]:
        by_rows, (early, self.early) = self.by_rows, (self.early, None)
        if self.is_asked() or torch.is_grad_enabled():
            del early
            return [*self._through_given(tangents), *[None] * len(by_rows.differentiated)]
        if early is None:
            for operand in by_rows.operands:
                operand.check(is_late=False)
            sums = by_rows.gradients(tangents)[1]
        else:
            sums = [own if own is None else own.mul_(tangents[0]) for own in early]
            del early
        for at, operand in enumerate(by_rows.differentiated):
            sums[at] = sums[at] if sums[at] is None else sums[at].to(operand.value.dtype)
        return [*[None] * len(self.given), *sums]

    def _through_given(self, tangents: Sequence[Any]) -> list[Any]:
        is_twice = torch.is_grad_enabled()
        with torch.enable_grad():
            aliases = [own.view_as(own) for own in self.given]  # The hooks must fire only once.
            results = self.by_rows.apply(self.whole(aliases))
        pairs = [pair for pair in zip(results, tangents, strict=True) if pair[1] is not None]
        ends, seeds = zip(*pairs, strict=True)
        wanted = [own for own in aliases if own.requires_grad]
        found = iter(
            torch.autograd.grad(ends, wanted, seeds, create_graph=is_twice, allow_unused=True)
        )
        return [next(found) if own.requires_grad else None for own in aliases]


class _InSlices(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call, ctx.count = call, len(inputs)
        ctx.set_materialize_grads(False)
        if not call.by_rows.is_early:
            return tuple(call.by_rows.values())
        results, call.early = call.by_rows.gradients(None)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        call = ctx.call
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the "
                "first backward() if the same output is to be differentiated again."
            )
        if not modes.retains_graph():
            ctx.call = None
        if all(tangent is None for tangent in tangents):
            return (None,) * (1 + ctx.count)
        return None, *call.gradients(tangents)
