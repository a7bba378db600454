"""Recipes for matrices whose rows can be computed one by one, and their evaluation."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from memfit._torch import modes
from memfit._torch.tensors import version_of

Rows = slice | torch.Tensor
"""Some rows of a matrix: a range, or their numbers."""
_SMALL_BYTES = 64 * 1024
_SAMPLES = 64
_CHANGED = (
    "These logits are computed when they are read, and a tensor that they follow from has been "
    "changed in place by something other than an optimizer. Read them before that, or fit the "
    "model with split=False."
)


class OwningStep(Protocol):
    """The step that a deferred tensor belongs to, which answers for the budget."""

    has_gone_backward: bool

    @property
    def is_waiting(self) -> bool:
        """Whether the step's backward pass is still to come."""

    def starts_backward(self, weight: torch.Tensor) -> bool:
        """Says whether the weight may now be changed by anything but an optimizer's step."""

    def holds(self, tensor: torch.Tensor) -> None:
        """Counts a tensor that lives as long as the step's outputs do."""

    def rows_at_once(self, rows: int, row_bytes: int, fixed_bytes: int) -> int:
        """Makes room for `fixed_bytes` and for a slice, and says how many rows that may have."""

    def run(self, work: Any, inputs: Sequence[torch.Tensor], peak_bytes: int) -> Any:
        """Calls `work`, which gives its results and what it keeps, as one operator of the step."""

    def note_avoided(self, nbytes: int) -> None:
        """Notes memory that plain PyTorch would have taken."""


class Operand:
    """An ordinary tensor in a recipe, with the values that it had when the recipe was made."""

    def __init__(self, tensor: torch.Tensor) -> None:
        is_differentiated = tensor.requires_grad and torch.is_grad_enabled()
        self.source = tensor if is_differentiated else None
        """Where its gradient goes."""
        self.given, self.value = tensor, tensor.detach()
        self._version: int | None = version_of(tensor)
        self._sample: torch.Tensor | None = None
        if tensor.nbytes <= _SMALL_BYTES:
            self.keep()

    @property
    def is_kept(self) -> bool:
        return self._version is None

    def keep(self) -> None:
        """Takes a copy, so that the program may change the tensor."""
        if not self.is_kept and version_of(self.given) == self._version:
            self.value, self._version, self._sample = self.value.clone(), None, None

    def watch(self) -> None:
        """Takes a sample, which shows a change that goes through `.data`."""
        self._sample = None if self.is_kept else self._sampled()

    def check(self, is_late: bool) -> None:
        if self.is_kept:
            return
        is_changed = version_of(self.given) != self._version
        if is_late and self._sample is not None and not modes.is_dry_run():
            is_changed |= not self._sample.allclose(self._sampled(), 0, 0, equal_nan=True)
        if is_changed:
            raise RuntimeError(_CHANGED)

    def _sampled(self) -> torch.Tensor:
        rows, columns = (max(size // _SAMPLES, 1) for size in self.value.shape)
        return self.value[::rows, ::columns].clone()


@dataclass(eq=False)
class Node:
    """A matrix in row-major order. It is the storage that deferred tensors are views of."""

    owner: OwningStep
    rows: int
    width: int
    dtype: torch.dtype
    device: torch.device
    whole: torch.Tensor | None = field(default=None, init=False)
    """The storage, once it has been made. The program may have changed it since."""

    _is_counted: bool = field(default=False, init=False)

    def uncounted_bytes(self) -> int:
        """Returns its size the first time, and then 0."""
        was_counted, self._is_counted = self._is_counted, True
        return 0 if was_counted else self.nbytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    @property
    def parts(self) -> list[Any]:
        raise NotImplementedError

    def evaluate(self, rows: Rows, evaluation: "Evaluation") -> torch.Tensor:
        raise NotImplementedError


@dataclass(eq=False)
class View:
    """Some rows of a node, arranged in `shape`, and a range of its columns."""

    node: Node
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    """It counts rows, as `offset` does."""
    offset: int
    columns: slice
    has_gradient: bool

    @classmethod
    def of(cls, node: Node, meta: torch.Tensor, has_gradient: bool) -> "View | None":
        """Returns None unless the last dimension of this view runs along the node's rows."""
        if not meta.dim() or not meta.numel() or (meta.stride(-1) != 1 and meta.shape[-1] > 1):
            return None
        offset, start = divmod(int(meta.storage_offset()), node.width)
        *shape, width = meta.shape
        steps = [step if size > 1 else 0 for size, step in zip(shape, meta.stride(), strict=False)]
        if start + width > node.width or any(step % node.width for step in steps):
            return None
        stride = tuple(step // node.width for step in steps)
        return cls(node, tuple(shape), stride, offset, slice(start, start + width), has_gradient)

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @functools.cached_property
    def numbers(self) -> torch.Tensor:
        """The node's row for each of its own."""
        every = torch.arange(self.node.rows, device=self.node.device)
        return every.as_strided(self.shape, self.stride, self.offset).reshape(-1)

    def in_node(self, rows: Rows) -> Rows:
        steps = (math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        pairs = zip(self.shape, self.stride, steps, strict=True)
        if any(size > 1 and own != step for size, own, step in pairs):
            return self.numbers[rows]
        if not self.offset:
            return rows
        if isinstance(rows, slice):
            return slice(rows.start + self.offset, rows.stop + self.offset)
        return rows + self.offset


@dataclass(eq=False)
class ByRow:
    """An operand that is broadcast to `shape`, and has one row for each element of that."""

    operand: Operand
    shape: tuple[int, ...]


@dataclass(eq=False)
class Product(Node):
    """A linear layer. Every recipe starts from one."""

    hidden: ByRow
    weight: Operand
    bias: Operand | None
    result: Operand | None = None
    """It replaces the operands once those may change, if it is smaller than they are."""

    @property
    def parts(self) -> list[Any]:
        return [self.result] if self.result else [self.hidden, self.weight, self.bias]

    def evaluate(self, rows: Rows, evaluation: "Evaluation") -> torch.Tensor:
        if self.result:
            return self.result.value[rows].clone()
        return evaluation.product(self, evaluation.of(self.hidden, rows).to(self.dtype))


@dataclass(eq=False)
class RowWise(Node):
    """An operator that computes each row from the same row of its arguments."""

    target: Any
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def parts(self) -> list[Any]:
        return self.args

    def evaluate(self, rows: Rows, evaluation: "Evaluation") -> torch.Tensor:
        return self.target(*(evaluation.of(own, rows) for own in self.args), **self.kwargs)


@dataclass(eq=False)
class Picked(Node):
    """The rows of a view that an index has picked."""

    view: View
    numbers: torch.Tensor

    @property
    def parts(self) -> list[Any]:
        return [self.view]

    def evaluate(self, rows: Rows, evaluation: "Evaluation") -> torch.Tensor:
        return evaluation.of(self.view, self.numbers[rows])


def ingredients(parts: Sequence[Any], needs_gradient: bool = False) -> list[Any]:
    """Lists each node and operand behind these parts once, or those that a gradient reaches."""
    found: dict[Any, None] = {}

    def visit(part: Any) -> Iterator[Any]:
        if isinstance(part, View) and (part.has_gradient or not needs_gradient):
            yield part.node
        elif isinstance(part, ByRow | Operand):
            operand = part.operand if isinstance(part, ByRow) else part
            yield from [operand] if operand.source is not None or not needs_gradient else ()

    queue = list(parts)
    for part in queue:
        for own in visit(part):
            queue += own.parts if isinstance(own, Node) and own not in found else ()
            found[own] = None
    return list(found)


class Evaluation:
    """Computes slices of recipes, and sums the gradients of their products' weights."""

    def __init__(self, differentiated: Sequence[Operand] = ()) -> None:
        self.leaves = {own: own.value.detach().requires_grad_() for own in differentiated}
        self.sums: dict[Operand, torch.Tensor] = {}
        self._weights: dict[Product, torch.Tensor] = {}
        self._known: dict[object, tuple[Rows, Any]] = {}

    def arguments(self, parts: Sequence[Any], rows: Rows) -> list[Any]:
        try:
            with modes.without_autocast():
                return [self.of(part, rows) for part in parts]
        finally:
            self._known.clear()

    def of(self, part: Any, rows: Rows) -> Any:
        if isinstance(part, Operand):
            return self.leaves.get(part, part.value)
        if isinstance(part, ByRow):
            return _rows_of(self.of(part.operand, rows), part.shape, rows)
        if not isinstance(part, View):
            return part
        # A node that two operators read is computed once.
        key = part.node, part.shape, part.stride, part.offset, id(rows)
        if key not in self._known:
            self._known[key] = rows, part.node.evaluate(part.in_node(rows), self)
        result = self._known[key][1]
        result = result if part.width == part.node.width else result[:, part.columns]
        return result if part.has_gradient else result.detach()

    def product(self, node: Product, hidden: torch.Tensor) -> torch.Tensor:
        if node not in self._weights:
            self._weights[node] = node.weight.value.to(node.dtype)
        weight = self._weights[node]
        bias = self.of(node.bias, slice(0)).to(node.dtype) if node.bias else None
        result = torch.nn.functional.linear(hidden, weight, bias)
        if node.weight not in self.leaves:
            return result
        add = functools.partial(self._add_product, node.weight, hidden.detach())
        return _Tap.apply(result, self.leaves[node.weight], add)

    def add(self, operand: Operand, gradient: torch.Tensor) -> None:
        """Half precision is summed in float32."""
        if operand in self.sums:
            self.sums[operand] += gradient
        else:
            self.sums[operand] = gradient.to(wide(gradient.dtype), copy=True)

    def _add_product(self, weight: Operand, hidden: torch.Tensor, tangent: torch.Tensor) -> None:
        if wide(tangent.dtype) is not tangent.dtype:
            self.add(weight, tangent.t() @ hidden)
        elif weight in self.sums:
            self.sums[weight].addmm_(tangent.t(), hidden)
        else:
            self.sums[weight] = tangent.t() @ hidden


class _Tap(torch.autograd.Function):
    """Shows a product's gradient to `add`, which sums the weight's in place."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, weight: torch.Tensor, add: Any) -> torch.Tensor:
        ctx.add = add
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        with modes.without_autocast():
            ctx.add(tangents[0])
        return tangents[0], None, None


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _rows_of(tensor: torch.Tensor, shape: tuple[int, ...], rows: Rows) -> torch.Tensor:
    tensor = tensor.expand(*shape, tensor.shape[-1])
    if tensor.is_contiguous() or len(shape) < 2:
        return tensor.reshape(-1, tensor.shape[-1])[rows]
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=tensor.device)
    steps = (math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return tensor[tuple(rows // step % size for step, size in zip(steps, shape, strict=True))]
