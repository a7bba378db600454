"""Operators at concrete sizes. A value is one storage; a `Ref` is a view of one."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from memfit._torch.as_cuda import kind_of
from memfit.planner.graph import Rerun

_CUDA_GRANULE = 512
_CUDA_LARGE = 2**20


def allocated_bytes(nbytes: int, device: torch.device) -> int:
    """The most that the device's allocator may count for a request."""
    if kind_of(device) != "cuda":
        return nbytes
    rounded = -(-nbytes // _CUDA_GRANULE) * _CUDA_GRANULE
    # A large block is not split unless more than 1 MiB would be left, and then counts in full.
    return rounded + _CUDA_LARGE * (rounded > _CUDA_LARGE)


def requested_bytes(allowed_bytes: int, device: torch.device) -> int:
    """Undoes the allowance that `allocated_bytes` makes for a block that is not split."""
    is_large = kind_of(device) == "cuda" and allowed_bytes > 2 * _CUDA_LARGE
    return allowed_bytes - _CUDA_LARGE * is_large


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements of storage from the first to the last."""
        steps = ((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 1 + sum(steps) if self.numel else 0

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """No gaps and no overlap, in whatever order."""
        return self.same_strides(self.densified().stride)

    @property
    def is_contiguous(self) -> bool:
        return self.same_strides(self.contiguous().stride)

    def same_strides(self, stride: Sequence[int]) -> bool:
        pairs = zip(self.shape, self.stride, stride, strict=True)
        return not self.numel or all(size == 1 or ours == theirs for size, ours, theirs in pairs)

    def same_as(self, other: "Layout") -> bool:
        alike = (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device)
        return alike and self.same_strides(other.stride)

    def contiguous(self) -> "Layout":
        return self._packed(range(len(self.shape)))

    def channels_last(self) -> "Layout":
        return self._packed((0, 2, 3, 1))

    def densified(self) -> "Layout":
        """The dense layout with the same order of dimensions."""
        dims = range(len(self.shape))
        return self._packed(sorted(dims, key=lambda dim: -(self.stride[dim] or math.inf)))

    def _packed(self, outer_to_inner: Sequence[int]) -> "Layout":
        stride, step = [0] * len(self.shape), 1
        for dim in reversed(outer_to_inner):
            stride[dim] = step
            step *= max(self.shape[dim], 1)
        return self._replace(stride=tuple(stride))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class View(NamedTuple):
    """One view operator, without the tensor that it is applied to."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Ref:
    value: int
    layout: Layout
    offset_bytes: int = 0
    """From the first element of the tensor that stands for the value."""
    is_whole: bool = True
    """It is that tensor itself."""
    views: tuple[View, ...] = field(default=(), compare=False, repr=False)
    """How it was made from that tensor, where that is known."""


class Value(NamedTuple):
    layout: Layout
    nbytes: int


@dataclass(frozen=True, eq=False)
class Op:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[int | None, ...]
    """One for each leaf of the result; None for those that are not new tensors."""
    rerun: Rerun = Rerun.FREELY
    draws_on: torch.device | None = None
    """The device whose default generator it advances."""
    is_backward: bool = False
    modules: tuple[tuple[int, str], ...] = ()
    """The `id` and class name of each module that it is in, from the outermost."""
    lines: tuple[tuple[str, int, str], ...] = ()
    """The file, line and function of each call that it was traced in, from the outermost."""
    sequence: int | None = None
    """Autograd's number, which a backward operator shares with its forward one."""

    @property
    def place(self) -> dict[str, Any]:
        """The fields that an operator which is added beside this one takes over."""
        names = ("is_backward", "modules", "lines", "sequence")
        return {name: getattr(self, name) for name in names}

    @functools.cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(leaves(Ref, (self.args, self.kwargs)))

    @functools.cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(ref.value for ref in self.refs))

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:
        return tuple(value for value in self.outputs if value is not None)


def leaves(kind: type, tree: Any) -> Iterator[Any]:
    """The instances of `kind` in nested lists, tuples and dicts."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves(kind, branch)
    elif isinstance(tree, dict):
        yield from leaves(kind, list(tree.values()))


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested lists, tuples and dicts, with `function` applied to the instances of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list):
        return [mapped(kind, function, branch) for branch in tree]
    if type(tree) is tuple:
        return tuple(mapped(kind, function, branch) for branch in tree)
    if isinstance(tree, dict):
        return {key: mapped(kind, function, branch) for key, branch in tree.items()}
    return tree


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, list | tuple):
        return [result]
    return [leaf for branch in result for leaf in flat_results(branch)]


def needed_ops(ops: Sequence[Op], wanted: set[int], given: frozenset[int]) -> list[int]:
    """The indices, in order, of the operators that make `wanted` out of `given`."""
    wanted = wanted - given
    needed = []
    for index in reversed(range(len(ops))):
        if not wanted.isdisjoint(ops[index].writes):
            needed.append(index)
            wanted.update(value for value in ops[index].reads if value not in given)
    return needed[::-1]
